# A cluster on one Docker host, with the demo profile. See docs/guides/containers.md.
name: wakeline

x-wakeline: &wakeline
  build: .
  restart: unless-stopped
  env_file:
    - path: providers.env
      required: false
  environment:
    WAKELINE_CONFIG: /etc/wakeline.toml
    PGPASSWORD: &database-password ${POSTGRES_PASSWORD:?set it in .env}
    AWS_ACCESS_KEY_ID: wakeline
    AWS_SECRET_ACCESS_KEY: &s3-secret ${S3_SECRET_KEY:?set it in .env}
  configs:
    - source: wakeline
      target: /etc/wakeline.toml
  volumes:
    - data:/data
  depends_on:
    postgres: { condition: service_healthy }
    s3: { condition: service_healthy }
    temporal: { condition: service_started }

services:
  server:
    <<: *wakeline
    command: serve --host 0.0.0.0 --demo
    ports:
      - 127.0.0.1:8420:8420
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8420/healthz')"]
      start_period: 30s

  worker:
    <<: *wakeline
    command: worker --demo
    scale: 2
    # Longer than [temporal] drain.
    stop_grace_period: 75s
    # Bubblewrap makes user namespaces and mounts its own /proc. Docker's defaults forbid both.
    security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: wakeline
      POSTGRES_PASSWORD: *database-password
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: pg_isready --host=127.0.0.1 --username=wakeline
      interval: 5s
      start_period: 30s

  # It keeps nothing through a restart, and need not: the servers tell it again of whatever is unfinished.
  temporal:
    image: temporalio/temporal:1.7.0
    restart: unless-stopped
    command: server start-dev --headless --ip 0.0.0.0
    environment:
      TEMPORAL_VERSION_CHECK_DISABLED: "1"

  s3:
    image: chrislusf/seaweedfs:4.09
    restart: unless-stopped
    # Only the S3 gateway asks for a key, so the other parts listen on loopback.
    command: >-
      server -s3 -ip=127.0.0.1 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0 -master.peers=none
      -master.volumePreallocate=false -master.telemetry=false
    environment:
      AWS_ACCESS_KEY_ID: wakeline
      AWS_SECRET_ACCESS_KEY: *s3-secret
    volumes:
      - s3:/data
    healthcheck:
      # It is healthy once it has the bucket, which the first check makes.
      test: >-
        wget -q -O /dev/null http://127.0.0.1:8888/buckets/wakeline/
        || { echo s3.bucket.create -name wakeline | weed shell -master=127.0.0.1:9333; false; }
      interval: 5s
      start_period: 30s

configs:
  wakeline:
    content: |
      [server]
      public_url = "http://localhost:8420"

      [store]
      url = "postgresql://wakeline@postgres/wakeline"

      [archive]
      url = "s3://wakeline"
      endpoint = "http://s3:8333"

      [temporal]
      address = "temporal:7233"

volumes:
  data:
  postgres:
  s3:
