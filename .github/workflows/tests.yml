name: Quick tests

on:
  push:
    branches: [main]
  pull_request:
  # New releases of the dependencies come without a commit.
  schedule:
    - cron: "17 5 * * 1"

permissions:
  contents: read

jobs:
  quick:
    name: ${{ matrix.os }}, ${{ matrix.releases }} releases
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
        releases: [oldest, newest]
        include:
          - {releases: oldest, python: "3.11", resolution: lowest-direct}
          - {releases: newest, python: "3.13", resolution: highest}
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install the releases at the bounds of pyproject.toml
        run: |
          python -m pip install uv
          uv venv --python python
          uv pip install --resolution ${{ matrix.resolution }} --only-binary :all: --requirements pyproject.toml
      - name: Install the package and the test tools, keeping those releases
        run: |
          uv pip freeze > "$RUNNER_TEMP/releases.txt"
          uv pip install --constraints "$RUNNER_TEMP/releases.txt" --editable ".[test]"
      - name: Test in that environment, and not in one that make sets up
        run: make --assume-old=.venv/.ready test-quick
