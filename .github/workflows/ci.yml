name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  CARGO_INCREMENTAL: 0
  CARGO_TERM_COLOR: always

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Cache crates and builds
        uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target/debug
            target/gpu
          key: cpu-${{ runner.os }}-${{ hashFiles('rust-toolchain.toml') }}-${{ hashFiles('Cargo.lock') }}
          restore-keys: cpu-${{ runner.os }}-${{ hashFiles('rust-toolchain.toml') }}-
      - name: Cache tools
        uses: actions/cache@v4
        with:
          path: ~/.cache/fulmen
          key: tools-${{ runner.os }}-${{ hashFiles('.ci/*.txt', 'xtask/src/setup.rs') }}
      - run: cargo xtask setup
      # Ubuntu 24.04 forbids them by default, and the tests of a full disk mount a tmpfs in one.
      - name: Allow user namespaces
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: cargo xtask ci
      - name: Keep the test reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: junit-cpu
          path: target/nextest/*/junit.xml

  cluster:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install
      - name: Cache crates and builds
        uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target/debug
          key: cluster-${{ runner.os }}-${{ hashFiles('rust-toolchain.toml') }}-${{ hashFiles('Cargo.lock') }}
          restore-keys: cluster-${{ runner.os }}-${{ hashFiles('rust-toolchain.toml') }}-
      # sudo would reset both variables, and root has no toolchain of its own.
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" cargo xtask cluster
      - name: Give root's files back, for the cache
        run: sudo chown --recursive "$USER" ~/.cargo target

  platforms:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install
      - name: Cache crates and builds
        uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target
          key: platforms-${{ runner.os }}-${{ hashFiles('rust-toolchain.toml') }}-${{ hashFiles('Cargo.lock') }}
      - run: cargo xtask platforms

  laptop:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install
      - name: Cache crates and builds
        uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target/debug
          key: laptop-${{ runner.os }}-${{ hashFiles('rust-toolchain.toml') }}-${{ hashFiles('Cargo.lock') }}
      - run: cargo test --locked --package fulmen-collectives --package fulmen-kernels --tests
      - name: Run the README's example
        run: |
          awk '/^```/ { is_rust = /rust/; next } is_rust' README.md > crates/fulmen/examples/readme.rs
          cargo run --locked --package fulmen --example readme
      - name: Stop a run under ddp, resume it, and compare it with an unbroken one
        run: |
          train() { cargo run --locked --package fulmen --example classify -- --strategy ddp --devices 2 "$@"; }
          train --run-dir unbroken --max-steps 60
          train --run-dir resumed --max-steps 25
          train --run-dir resumed --max-steps 60 --resume auto
          cmp {unbroken,resumed}/checkpoints/last/model.safetensors

  gpu:
    # It needs a runner with an NVIDIA GPU and the packages of docs/nvidia.md, named in this repository variable.
    if: vars.GPU_RUNNER != ''
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install
      - name: Cache crates and builds
        uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            ~/.local/share/tracel
            target/cuda
            target/gpu
            target/release
          key: gpu-${{ runner.os }}-${{ hashFiles('rust-toolchain.toml') }}-${{ hashFiles('Cargo.lock') }}
      - run: cargo xtask gpu
      - name: Keep the test report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: junit-gpu
          path: target/fulmen-gpu/results

  benchmark:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install
      - name: Cache crates and builds
        uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target/release
          key: benchmark-${{ runner.os }}-${{ hashFiles('rust-toolchain.toml') }}-${{ hashFiles('Cargo.lock') }}
      - run: cargo xtask bench
