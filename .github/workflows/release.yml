name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { os: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
          - { os: macos-15, target: aarch64-apple-darwin }
          - { os: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: rustup toolchain install 1.100 --profile minimal && rustup default 1.100
      - name: Build the command
        run: |
          cargo install --locked --path crates/lowbit --root installed
          mkdir dist && cp LICENSE installed/bin
          tar -czf dist/lowbit-${{ matrix.target }}.tar.gz -C installed/bin .
      - name: Build the wheel
        uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: "1.100"
          manylinux: "2_28"
          args: --release --out dist
      - name: Run both
        run: |
          installed/bin/lowbit logits tests/fixtures/llama-ct-nvfp4 --ids 1,2,3 -o logits.npy
          pip install dist/*.whl
          python -c "import lowbit, numpy; assert (lowbit.Model('tests/fixtures/llama-ct-nvfp4').logits([1, 2, 3]) == numpy.load('logits.npy')).all()"
      - name: Quantize and serve
        run: python scripts/smoke_test.py installed/bin/lowbit
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --generate-notes --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
