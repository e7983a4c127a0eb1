"""A real S3 server in this process, which counts its requests and can be made to fail."""

import logging
import threading
from collections.abc import Callable

import boto3
from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response


class Bucket:
    def __init__(self, name: str, host: str = "127.0.0.1", port: int = 0) -> None:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.name, self.host, self.port = name, host, port
        self.requests: list[str] = []
        self.failure: Callable[[Request], int | None] = lambda request: None
        """The HTTP status that a request gets in place of its answer."""
        self._s3 = DomainDispatcherApplication(create_backend_app)
        s3_backends.reset()  # moto keeps objects per process
        self.start()
        keys = {"aws_access_key_id": "me", "aws_secret_access_key": "-"}
        self.client = boto3.client("s3", "us-east-1", endpoint_url=f"http://{host}:{self.port}", **keys)
        self.client.create_bucket(Bucket=name)

    def start(self) -> None:
        self._server = make_server(self.host, self.port, self._answer, threaded=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self) -> None:
        """Connections are refused from now on. The objects stay."""
        self._server.shutdown()
        self._server.server_close()

    def uri(self, path: object, keys: str = "me:hunter2@") -> str:
        return f"s3://{keys}{self.name}/{path}?scheme=http&region=us-east-1&endpoint_override={self.host}:{self.port}"

    def _answer(self, environ, start_response):
        request = Request(environ)
        self.requests.append(f"{request.method} {request.full_path}")
        if status := self.failure(request):
            request.get_data()
            return Response(status=status)(environ, start_response)
        return self._s3(environ, start_response)
