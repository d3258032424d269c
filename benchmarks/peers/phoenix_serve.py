"""`phoenix serve` without its gRPC port, which is not measured, and would listen on every address."""

from phoenix.server.grpc_server import GrpcServer
from phoenix.server.main import main


async def skip_grpc_start(_: GrpcServer) -> None:
    return None


if __name__ == "__main__":
    GrpcServer.__aenter__ = skip_grpc_start
    main()
