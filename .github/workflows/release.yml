name: Release

# A tag makes a draft release with the archives. A run by hand only keeps them as its artifacts.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  archive:
    strategy:
      matrix:
        include:
          # An old system, since the programs need a glibc no older than its own.
          - os: ubuntu-22.04
            tuple: x86_64-unknown-linux-gnu
            rustflags: ""
          # With the C runtime linked in, the programs need no Visual C++ Redistributable.
          - os: windows-latest
            tuple: x86_64-pc-windows-msvc
            rustflags: -C target-feature=+crt-static
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      RUSTUP_TOOLCHAIN: stable-${{ matrix.tuple }}
      RUSTFLAGS: ${{ matrix.rustflags }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: .ci/archive
      - run: target/release/strata-bench run manifests/kv-sweep.toml --set repeats=2
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.tuple }}
          path: |
            target/strata-*.tar.gz
            target/strata-*.zip
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: archive
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum strata-* > SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes strata-* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
