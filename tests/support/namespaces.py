"""Runs commands in network namespaces of their own, which reach nothing outside."""

import shutil
import subprocess

import pytest


def isolated(script, *kinds):
    """The command that runs a shell script where the only interface is loopback."""
    unshare = ["unshare", "--net", "--uts", "--mount", *kinds]
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs iproute2 and unshare")
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    return [*unshare, "bash", "-ec", f"ip link set lo up\n{script}"]


def two_nodes(first, second):
    """Runs two commands at once, on hosts node0 and node1 at 10.0.0.1 and 10.0.0.2."""
    return isolated(f"""
        hostname node0
        mkdir -p /run/netns && mount -t tmpfs none /run/netns
        printf '127.0.0.1 localhost\\n10.0.0.1 node0\\n10.0.0.2 node1\\n' > hosts
        mount --bind hosts /etc/hosts
        ip netns add other
        ip link add wire type veth peer name wire netns other
        ip address add 10.0.0.1/24 dev wire && ip link set wire up
        ip -n other address add 10.0.0.2/24 dev wire && ip -n other link set wire up
        ip -n other link set lo up
        export GLOO_SOCKET_IFNAME=wire
        ip netns exec other unshare --uts sh -c 'hostname node1; exec "$@"' sh {second} &
        {first}
        wait $!
    """)
