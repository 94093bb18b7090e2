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

# The wheel asks for the Triton that this commit pins, as PyTorch's nightlies do. It has had several names.
case " ${SPEEDTRAP_WITH:-} " in *triton*) has_triton=1 ;; *) has_triton="${SPEEDTRAP_CPU:-}" ;; esac
if [ -z "$has_triton" ] && [ -f .ci/docker/triton_version.txt ]; then
    pin="$(cat .ci/docker/triton_version.txt)+git$(cut -c1-8 .ci/docker/ci_commit_pins/triton.txt)"
    suffix=
    if [ "${USE_ROCM:-}" = 1 ] || { [ -e /dev/kfd ] && [ ! -e /dev/nvidiactl ]; }; then suffix=-rocm; fi
    for name in "triton$suffix" "pytorch-triton$suffix" ""; do
        if [ -z "$name" ]; then
            echo "error: no index has Triton $pin, which this commit pins." \
                "Give PyTorch's index with --nightlies, or one Triton for all commits with --with triton==VERSION." >&2
            exit 1
        fi
        echo "$name==$pin" | "$UV" pip compile --quiet --no-deps - >/dev/null 2>&1 && break
    done
    others="${PYTORCH_EXTRA_INSTALL_REQUIREMENTS:-}"
    export PYTORCH_EXTRA_INSTALL_REQUIREMENTS="${others:+$others | }$name==$pin"
fi

# PyTorch's wheels for x86 have MKL linked in, and without it Inductor lowers matrix products in another way.
# With BLAS set, a build that cannot find it fails.
if [ "$(uname -sm)" = "Linux x86_64" ] && [ "${BLAS:-MKL}" = MKL ]; then
    mkl="$(sed -n 's/^MKL_VERSION=\([0-9.]*\)$/==\1/p' .ci/docker/common/install_mkl.sh 2>/dev/null || true)"
    "$UV" pip install --quiet --no-deps "mkl-static$mkl" "mkl-include$mkl"
    export BLAS=MKL USE_STATIC_MKL=1
    export CMAKE_INCLUDE_PATH="$VIRTUAL_ENV/include${CMAKE_INCLUDE_PATH:+:$CMAKE_INCLUDE_PATH}"
    export CMAKE_LIBRARY_PATH="$VIRTUAL_ENV/lib${CMAKE_LIBRARY_PATH:+:$CMAKE_LIBRARY_PATH}"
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
