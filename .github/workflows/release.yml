name: Release
on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]
permissions:
  contents: read
defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        # The container sets the oldest glibc that the program runs on: 2.36.
        include:
          - target: x86_64-unknown-linux-gnu
            runner: ubuntu-24.04
            container: rust:1.95-bookworm
            features: cuda,wgpu,otel
          - target: aarch64-unknown-linux-gnu
            runner: ubuntu-24.04-arm
            container: rust:1.95-bookworm
            features: otel
          - target: aarch64-apple-darwin
            runner: macos-15
            container: ""
            features: otel
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 90
    env:
      TARGET: ${{ matrix.target }}
      FEATURES: ${{ matrix.features }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - if: runner.os == 'macOS'
        run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo build --release --locked --package actorlm --target "$TARGET" --features "$FEATURES"
      - name: Check the version, and generate with a tiny model
        run: |
          program="target/$TARGET/release/actorlm"
          version=$("$program" --version)
          if [ "$version" != "actorlm ${GITHUB_REF_NAME#v}" ]; then
            echo "::error::the tag is $GITHUB_REF_NAME, but the program is $version"
            exit 1
          fi
          echo '{"prompt": "Hello", "max_tokens": 4}' |
            "$program" generate --model tests/fixtures/tiny-bf16 --device cpu --kv-budget 64MiB --input -
      - name: Pack
        run: |
          name="actorlm-$GITHUB_REF_NAME-$TARGET"
          mkdir "$name"
          cp -R "target/$TARGET/release/actorlm" README.md LICENSE-APACHE LICENSE-MIT docs deploy "$name"
          tar -czf "$name.tar.gz" "$name"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: actorlm-*.tar.gz
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum actorlm-*.tar.gz >SHA256SUMS
      - name: Attach the files to the tag's release, which is made if there is none
        run: |
          files=(actorlm-*.tar.gz SHA256SUMS)
          if gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1; then
            gh release upload "$GITHUB_REF_NAME" --clobber "${files[@]}"
          else
            flags=(--verify-tag --generate-notes)
            [[ $GITHUB_REF_NAME != *-* ]] || flags+=(--prerelease)
            gh release create "$GITHUB_REF_NAME" "${flags[@]}" "${files[@]}"
          fi
