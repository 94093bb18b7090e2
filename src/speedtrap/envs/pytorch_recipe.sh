#!/bin/sh
# Builds wheels of torch, and of torchvision if it was asked for, into dist/.
#
# It starts in a clean checkout with its submodules, in a private environment, with these variables:
#   UV              the uv program
#   SPEEDTRAP_WITH  the names of the packages given with --with
#   SPEEDTRAP_CPU   1 if the work needs no accelerator
# PyTorch's own variables, such as MAX_JOBS and TORCH_CUDA_ARCH_LIST, are passed through.
set -eu

# A step that spans a day of commits recompiles little, if a cache remembers the rest.
for launcher in ccache sccache; do
    if command -v "$launcher" >/dev/null; then
        export CMAKE_C_COMPILER_LAUNCHER="$launcher" CMAKE_CXX_COMPILER_LAUNCHER="$launcher"
        export CMAKE_CUDA_COMPILER_LAUNCHER="$launcher"
        break
    fi
done
[ -n "${CMAKE_CXX_COMPILER_LAUNCHER:-}" ] || echo "warning: without ccache, every commit is compiled in full" >&2

export BUILD_TEST="${BUILD_TEST:-0}"
if [ -n "${SPEEDTRAP_CPU:-}" ]; then
    export USE_CUDA="${USE_CUDA:-0}" USE_ROCM="${USE_ROCM:-0}" USE_XPU="${USE_XPU:-0}"
fi

git submodule --quiet foreach --recursive git clean -ffdxq
# Older commits have only the second file, and leave out the tools.
[ -f requirements-build.txt ] && requirements=requirements-build.txt || requirements=requirements.txt
"$UV" pip install --quiet --requirement "$requirements" build cmake ninja setuptools wheel
# CMake 4 refuses the oldest submodules without this.
export CMAKE_POLICY_VERSION_MINIMUM="${CMAKE_POLICY_VERSION_MINIMUM:-3.5}"
python -m build --wheel --no-isolation --skip-dependency-check --outdir dist

case " ${SPEEDTRAP_WITH:-} " in
*" torchvision "*)
    # At the commit that PyTorch's own tests use, and against the torch that was just built.
    vision="$(dirname "$PWD")/vision"
    git init --quiet "$vision"
    git -C "$vision" fetch --quiet --depth=1 "${TORCHVISION_REPOSITORY:-https://github.com/pytorch/vision.git}" \
        "$(cat .github/ci_commit_pins/vision.txt)"
    git -C "$vision" checkout --quiet --force FETCH_HEAD
    git -C "$vision" clean -ffdxq
    "$UV" pip install --quiet dist/torch-*.whl
    wheels="$PWD/dist"
    cd "$vision"
    python -m build --wheel --no-isolation --skip-dependency-check --outdir "$wheels"
    ;;
esac
