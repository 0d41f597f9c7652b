FROM python:3.12-slim

# "[gpu]" adds CuPy and the CUDA libraries. The driver comes from the host, through the NVIDIA container toolkit.
ARG EXTRAS=""

ENV ORT_DISABLE_TELEMETRY=1 \
    PYTHONUNBUFFERED=1 \
    NODEWISE_DATA=/data

# onnxruntime's StringNormalizer asks for this locale, and refuses the model without it.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends locales \
    && localedef --inputfile en_US --charmap UTF-8 en_US.UTF-8 \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /source/
COPY src /source/src
COPY engine /source/engine
COPY service /source/service
COPY workers /source/workers
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS}" \
    && useradd --create-home --uid 10001 nodewise \
    && install --directory --owner nodewise --group nodewise /data

USER nodewise
WORKDIR /home/nodewise
VOLUME /data
EXPOSE 8000

HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz', timeout=4)"]

ENTRYPOINT ["nodewise"]
CMD ["serve", "--host", "0.0.0.0"]
