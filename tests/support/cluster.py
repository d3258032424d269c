"""Two servers and two workers on real PostgreSQL, Temporal and S3, with the interface of `Server`."""

import itertools

from cluster.nodes import ServerNode, WorkerNode
from cluster.process import start_processes
from tests.support.server import WAKELINE, Server, User


class LoadBalancedUser(User):
    """Each request, and each WebSocket, goes to the next server, as through a load balancer."""

    def __init__(self, cluster, name, key):
        self._select_server = lambda: cluster
        super().__init__(cluster.url, name, key)
        self._select_server = cluster.select_server
        for http in (self.http, self._http):
            http.event_hooks["request"].append(self._route_request)

    @property
    def url(self):
        return self._select_server().url

    @url.setter
    def url(self, _):
        """Ignores the assignment in the client's constructor."""

    def _route_request(self, request):
        request.url = request.url.copy_with(port=self._select_server().port)


class Cluster(Server):
    """`start`, `stop`, `kill` and `restart` apply to every node. `url` and `port` are the first server's."""

    def __init__(
        self, directory, config, *, services, servers=2, workers=2, arguments=(), program=WAKELINE, s3=None, **options
    ):
        self.services = services
        self._request_counter = itertools.count()
        options["store_url"] = options.get("store_url") or services.postgres.create_database()
        super().__init__(directory, config, s3=s3 or services.s3, program=program, **options)
        serve, work = ([*program, subcommand, *self.store_options, *arguments] for subcommand in ("serve", "worker"))
        self.servers = [
            ServerNode(f"server-{number}", directory, serve, self.env, None if number else self.port)
            for number in range(servers)
        ]
        self.workers = [WorkerNode(f"worker-{number}", directory, work, self.env) for number in range(workers)]

    @property
    def nodes(self):
        return [*self.servers, *self.workers]

    @property
    def task_queue(self):
        return self.prefix

    @property
    def log(self):
        return "".join(f"--- {node.name}\n{node.log}" for node in self.nodes)

    def start(self, **env):
        """Starts the processes that are not running."""
        start_processes([node for node in self.nodes if not node.is_alive], **env)
        return self

    def stop(self):
        for node in self.nodes:
            node.terminate()
        return max((node.wait() for node in self.nodes), key=abs)

    def kill(self):
        for node in self.nodes:
            node.kill()

    def select_server(self):
        """Returns the next server in rotation, preferring those that are serving."""
        available = [server for server in self.servers if server.is_serving] or self.servers
        return available[next(self._request_counter) % len(available)]

    def _build_config_tables(self):
        temporal = {"address": self.services.temporal.address, "task_queue": self.task_queue}
        return super()._build_config_tables() | {"server": {"public_url": self.url}, "temporal": temporal}

    def _create_client(self, name, key):
        return LoadBalancedUser(self, name, key)
