# The full image has a compiler, for platforms on which a dependency has no wheel.
FROM python:3.11-bookworm AS build
RUN pip install --no-cache-dir uv==0.13.15
ENV UV_PROJECT_ENVIRONMENT=/opt/headrace UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /source
# Dependencies come first, so that a change to the code reuses their layer.
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-dev --no-install-project
COPY README.md ./
COPY schemas schemas
COPY streams streams
RUN uv sync --locked --no-dev --no-editable

FROM python:3.11-slim-bookworm
COPY --from=build /opt/headrace /opt/headrace
# Any user id can run the image, and /tmp is the one folder that all of them can write to.
ENV PATH=/opt/headrace/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
WORKDIR /tmp
USER 65532:65532
ENTRYPOINT ["headrace"]
CMD ["--help"]
