name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    # The oldest glibc that the packages are to run on.
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: scripts/package packages
      - name: Check that the tag is the program's version
        run: test "$(target/release/aenv --version)" = "aenv ${GITHUB_REF_NAME#v}"
      - run: gh release create "$GITHUB_REF_NAME" --generate-notes packages/*
        env:
          GH_TOKEN: ${{ github.token }}
