"""A real S3 server on loopback, filled by the AWS SDK.

The SDK is imported where it is used, so that `hw-tests/real` runs without it.
"""

import os
from pathlib import Path
from typing import Any

from harness.process import Server, free_port, listening

BUCKET = "datasets"
PREFIX = "train"
SOURCE = f"s3://{BUCKET}/{PREFIX}"
REGION = "us-east-1"
ACCESS_KEY = "forebay-test"
SECRET_KEY = "forebay-test-secret"
CLIENT_ENV = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


class S3:
    def __init__(self, home: Path, minio: Path | None, s3s_fs: Path | None) -> None:
        self.port = free_port()
        data = home / "s3"
        data.mkdir()
        env = {}
        if minio:
            command = [str(minio), "server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
            command += ["--certs-dir", str(home / "certs")]
            env = {
                "MINIO_ROOT_USER": ACCESS_KEY,
                "MINIO_ROOT_PASSWORD": SECRET_KEY,
                "MINIO_BROWSER": "off",
                "MINIO_UPDATE": "off",
            }
        else:
            command = [str(s3s_fs), "--host", "127.0.0.1", "--port", str(self.port)]
            command += ["--access-key", ACCESS_KEY, "--secret-key", SECRET_KEY]
        self.server = Server([*command, data], home / "s3.log", env)
        self.server.wait_until("listen", lambda: listening(self.port))

    def client(self) -> Any:
        import boto3
        from botocore.config import Config
        from botocore.handlers import add_expect_header

        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(CLIENT_ENV)
        config = Config(
            s3={"addressing_style": "path"},
            # MinIO listens a little before it is ready, and answers 503 until then.
            retries={"mode": "standard", "max_attempts": 10},
            request_checksum_calculation="when_required",
        )
        url = f"http://127.0.0.1:{self.port}"
        client = boto3.client("s3", REGION, endpoint_url=url, config=config)
        # With `Expect: 100-continue`, the request after an empty object's can hang for minutes.
        client.meta.events.unregister("before-call.s3", add_expect_header)
        return client

    def upload(self, root: Path) -> None:
        """Uploads a tree under the prefix, and a neighbour that must stay out of the dataset."""
        from boto3.s3.transfer import TransferConfig

        client = self.client()
        client.create_bucket(Bucket=BUCKET)
        client.put_object(Bucket=BUCKET, Key=f"{PREFIX}2/x", Body=b"outside the prefix")
        # The largest file goes up in parts, so its ETag is not an MD5.
        parts = TransferConfig(multipart_threshold=8 << 20, use_threads=False)
        for path in root.rglob("*"):
            key = f"{PREFIX}/{path.relative_to(root)}"
            if path.is_file():
                client.upload_file(str(path), BUCKET, key, Config=parts)
            elif not any(path.iterdir()):
                client.put_object(Bucket=BUCKET, Key=f"{key}/")
