# The image of every container in rayjob.yaml. In a folder that holds your recipe.yaml and any classes of your own:
#   pip wheel --no-deps --wheel-dir dist PATH/TO/raytrain
#   docker build --file PATH/TO/raytrain/deploy/Dockerfile --tag my-registry/raytrain:0.1.0 .
FROM python:3.12-slim

# KubeRay's probes use wget, and torch.compile a compiler. torch's wheel brings CUDA, and the node the driver.
RUN apt-get update && apt-get install -y --no-install-recommends wget g++ && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# No virtual environment: KubeRay starts a login shell, which resets PATH.
COPY dist/raytrain-*.whl /tmp/
RUN pip install --no-cache-dir /tmp/raytrain-*.whl ray==2.61.0 torch==2.14.1 timm==1.0.32 mlflow==3.19.0 pyarrow==26.0.1

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /app
# By name, so that neither data nor a file of keys gets into the image.
COPY recipe.yaml *.py /app/
