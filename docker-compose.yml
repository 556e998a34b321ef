x-rulewood: &rulewood
  build: .
  # Built versions belong to this user. Set both to your own ids, from `id -u` and `id -g`.
  user: "${RULEWOOD_UID:-1000}:${RULEWOOD_GID:-1000}"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  build:
    <<: *rulewood
    command: [build, /models]
    network_mode: none
    volumes:
      - ./models:/models
      - compiled:/cache

  serve:
    <<: *rulewood
    # Only this machine can reach the port, so a key is optional. Set one before you publish it further.
    command: [serve, /models, --host, 0.0.0.0, --allow-no-key, --port, "8000"]
    environment:
      RULEWOOD_API_KEY: ${RULEWOOD_API_KEY:-}
    depends_on:
      build:
        condition: service_completed_successfully
    ports:
      - "127.0.0.1:${RULEWOOD_PORT:-8000}:8000"
    volumes:
      - ./models:/models:ro
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/ready', timeout=3)"]
      interval: 10s
      timeout: 5s
      start_period: 10s

volumes:
  compiled:
