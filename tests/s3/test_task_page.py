"""The program and the commands of docs/save-to-s3.md do what the page shows, against MinIO."""

from manual import follow


def test_a_run_in_a_bucket(tmp_path):
    follow("docs/save-to-s3.md", tmp_path, "train.py")
