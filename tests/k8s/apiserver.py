"""A real kube-apiserver on loopback. It has no nodes or controllers, so it starts no pods."""

import contextlib
import json
import os
import subprocess

from cli_runner import Command, find_free_port
from services import generate_secret, require_program, run_server


class Kubectl:
    """Runs kubectl with the kubeconfig in `directory`."""

    def __init__(self, directory):
        self.environment = os.environ | {
            "KUBECONFIG": str(directory / "kubeconfig"),
            "KUBECACHEDIR": str(directory / "cache"),
        }

    def run_unchecked(self, *arguments, stdin=None):
        command = [require_program("kubectl"), *map(str, arguments)]
        options = {"env": self.environment, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(command, input=stdin, **options)

    def __call__(self, *arguments, stdin=None):
        result = self.run_unchecked(*arguments, stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result.stdout


@contextlib.contextmanager
def run_api_server(directory):
    """Start etcd and kube-apiserver, and yield a `Kubectl` for them."""
    token, port, kubectl = generate_secret(), find_free_port(), Kubectl(directory)
    client_url, peer_url = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    key_path = directory / "accounts.key"
    subprocess.run([require_program("openssl"), "genrsa", "-out", key_path], check=True)
    (directory / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "tls/apiserver.crt"}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").write_text(json.dumps(kubeconfig))
    etcd_flags = f"""
        --data-dir=etcd --listen-client-urls={client_url} --advertise-client-urls={client_url}
        --listen-peer-urls={peer_url} --initial-advertise-peer-urls={peer_url}
        --initial-cluster=default={peer_url}
    """
    # No controller creates default service accounts, so the plugin that requires one is disabled.
    server_flags = f"""
        --etcd-servers={client_url} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={port} --cert-dir=tls --token-auth-file=tokens.csv --authorization-mode=RBAC
        --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
        --service-account-issuer={cluster["server"]} --service-account-key-file=accounts.key
        --service-account-signing-key-file=accounts.key --disable-admission-plugins=ServiceAccount
    """

    def start_program(name, flags):
        return Command(directory, *flags.split(), program=[require_program(name)])

    def is_ready():
        return kubectl.run_unchecked("get", "--raw=/readyz").returncode == 0

    with (
        run_server(start_program("etcd", etcd_flags), lambda: True),
        run_server(start_program("kube-apiserver", server_flags), is_ready),
    ):
        yield kubectl
