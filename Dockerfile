FROM python:3.11-slim-trixie AS build
RUN apt-get update && apt-get install --yes --no-install-recommends nodejs npm
COPY . /source
# Without a new enough Node.js the wheel would be built all the same, with no Web in it.
RUN pip wheel --no-deps --wheel-dir /wheel /source && test -e /source/src/wakeline/server/static/index.html

FROM python:3.11-slim-trixie
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap git tini \
    && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=s3,temporal
RUN --mount=from=build,source=/wheel,target=/wheel --mount=source=constraints.txt,target=/constraints.txt \
    pip install --no-cache-dir --constraint /constraints.txt "$(echo /wheel/*.whl)[$EXTRAS]"
RUN useradd --uid 1000 --create-home wakeline && install --directory --owner=wakeline --mode=0700 /data

USER wakeline
WORKDIR /home/wakeline
ENV WAKELINE_DATA_DIR=/data
VOLUME /data
EXPOSE 8420
# Commands leave orphans, which process 1 must reap.
ENTRYPOINT ["tini", "--", "wakeline"]
CMD ["serve", "--host", "0.0.0.0"]
