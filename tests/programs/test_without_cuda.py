"""The other tests have CUDA and aws-c-s3. This builds the library and the example without."""

from helpers import BIN, REPOSITORY, mpirun, run


def test_the_trainer_builds_and_runs(tmp_path):
    options = [
        "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON",
        "-DCMAKE_DISABLE_FIND_PACKAGE_aws-c-s3=ON",
        "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON",
        "-DCMAKE_CXX_COMPILER_LAUNCHER=ccache",
    ]
    # Beside the main build, relative paths are the same, so the compiler cache has most objects.
    build = BIN.parent.with_name(f"{BIN.parent.name}-without-cuda")
    assert (
        "without CUDA"
        in run("cmake", "-S", REPOSITORY, "-B", build, "-G", "Ninja", *options).stdout
    )
    run("cmake", "--build", build, "--target", "shardkeep_train", "-j", 2, timeout=1100)
    trainer = build / "bin" / "shardkeep_train"
    assert "libnccl" not in run("ldd", trainer).stdout
    for start in "starting", "resumed":
        assert start in mpirun(2, trainer, tmp_path / "c", 2, REPOSITORY / "README.md").stderr
    refusal = mpirun(1, trainer, "s3://bucket/run", 2, REPOSITORY / "README.md", status=1)
    assert "no S3 client" in refusal.stderr
