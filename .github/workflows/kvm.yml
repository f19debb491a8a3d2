name: KVM

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: kvm-${{ github.ref }}
  cancel-in-progress: true

jobs:
  kvm:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        disks: [fuse, ublk]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - run: source scripts/common.sh && install_build_packages && cargo build --locked --release -p aenv
      - name: Look for ublk
        id: ublk
        if: matrix.disks == 'ublk'
        run: |
          if ! sudo modprobe ublk_drv; then
            sudo apt-get install -y --no-install-recommends "linux-modules-extra-$(uname -r)" || true
          fi
          # `aenv doctor` knows the kernels on which ublk must not be tried.
          ublk=$(sudo target/release/aenv doctor --disk-transport ublk | jq '.checks[] | select(.name == "ublk")')
          if [[ $(jq -r .status <<<"$ublk") == error ]]; then
            echo "::warning::Nothing ran on ublk, which is $(jq -r .detail <<<"$ublk")"
            echo missing=true >>"$GITHUB_OUTPUT"
          fi
      # scripts/test installs MinIO with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - if: steps.ublk.outputs.missing != 'true'
        run: scripts/test-kvm ${{ matrix.disks }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: reports-${{ matrix.disks }}
          path: target/kvm-reports
          if-no-files-found: ignore
