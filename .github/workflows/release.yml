# Makes a release from a tag such as v0.2.0. CONTRIBUTING.md lists the repository's variables and secrets.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  tag:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: .ci/check-tag "$GITHUB_REF_NAME"

  test:
    needs: tag
    uses: ./.github/workflows/ci.yml

  wheels:
    needs: tag
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl
          if-no-files-found: error

  images:
    needs: [test, wheels]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, gpu, gpu-cuda12]
    env:
      TARGET: ${{ matrix.target }}
      TORCH_INDEX: ${{ vars.TORCH_INDEX }}
      IMAGE_REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for CUDA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build, in the manifest format that SageMaker takes
        run: |
          docker buildx build . --platform linux/amd64 --target "$TARGET" --build-arg TORCH_INDEX="$TORCH_INDEX" \
            --label "org.opencontainers.image.version=${GITHUB_REF_NAME#v}" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --provenance=false --output type=image,name=mainstay:release,oci-mediatypes=false
      - name: Try it
        run: test "$(docker run --rm --network none mainstay:release --version)" = "mainstay ${GITHUB_REF_NAME#v}"
      - name: Push it
        if: env.IMAGE_REPOSITORY != ''
        env:
          USERNAME: ${{ vars.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          image="$IMAGE_REPOSITORY:${GITHUB_REF_NAME#v}-$TARGET"
          docker login --username "$USERNAME" --password-stdin "${IMAGE_REPOSITORY%%/*}" <<< "$PASSWORD"
          docker tag mainstay:release "$image"
          docker push "$image"
      - name: Or say that it was not pushed
        if: env.IMAGE_REPOSITORY == ''
        run: echo "::warning::The $TARGET image was not pushed, since the variable IMAGE_REPOSITORY is not set"

  publish:
    needs: images
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: wheels
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release create "$GITHUB_REF_NAME" ./*.whl --repo "$GITHUB_REPOSITORY" --verify-tag \
            --notes "To upgrade, see $GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md"
