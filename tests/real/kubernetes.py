"""A Kubernetes cluster of real parts, all inside `jail`, and an image with the least that we allow.

Each node has its own kubelet and containerd, and pods have addresses of their own. There is no GPU
and no EFA: the nodes' statuses are patched to advertise them, and the image holds the files and
canned programs of `tests.checks.node`. PyTorch is mounted into every container, to spare copying.
"""

import inspect
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from tests.checks.node import Node
from tests.real import fetch, image, jail
from tests.real.hosts import wait_for

NODES = ("gpu-1", "gpu-2", "gpu-3")
TYPE = "p5.4xlarge"
SERVER = "https://127.0.0.1:6443"
ROLE = Path(__file__).parents[2] / "examples/kubernetes-role.yaml"

_LEND = """
for name in servers runtime packages; do mkdir $name; mount --bind "$1" $name; shift; done
exec "$@"
"""
_START = r"""
mount --make-rshared /
mkdir /run/etcd
ip link add v0 type veth peer name v1
ip addr add 198.18.0.1/24 dev v0
ip link set v0 up; ip link set v1 up
openssl genrsa -out accounts.key 2048 2> /dev/null
etcd --data-dir /run/etcd --unsafe-no-fsync > etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certs --token-auth-file tokens \
  --advertise-address 198.18.0.1 --authorization-mode RBAC --audit-policy-file audit.json \
  --audit-log-path audit.log --service-account-key-file accounts.key \
  --service-account-signing-key-file accounts.key --service-account-issuer https://127.0.0.1 \
  --service-cluster-ip-range 198.18.255.0/24 --kubelet-preferred-address-types InternalIP \
  --enable-admission-plugins PodNodeSelector --disable-admission-plugins TaintNodesByCondition \
  > api.log 2>&1 &
for node in "$@"; do unshare --mount sh -e node.sh "$node" > "$node/log" 2>&1 & done
until [ -e ready ]; do sleep 0.2; done
kube-scheduler --kubeconfig admin --leader-elect=false --secure-port 0 > scheduler.log 2>&1
"""
_NODE = r"""
for place in /run /var/lib /var/log; do mount -t tmpfs node $place; done
mount --make-rshared /
containerd --config "$1/containerd.toml" &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.2; done
ctr --namespace k8s.io images import --snapshotter native image.tar
until [ -e ready ]; do sleep 0.2; done
exec kubelet --config "$1/kubelet.json" --kubeconfig admin --hostname-override "$1" \
  --node-ip 198.18.0.1
"""
_CONTAINERD = """\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{tag}"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{folder}/spec.json"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{folder}/runtime/usr/lib/cni"
conf_dir = "{folder}/{node}/cni"
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "healthzPort": 0,
    "nodeStatusUpdateFrequency": "2s",
    "resolvConf": "",
    "volumePluginDir": "/run/volumes",
}
# With no GPU, a benchmark becomes a small one over gloo. With no NCCL log, it proves nothing.
_SITE = """\
import os, sys
if sys.argv[0].endswith("torch_perf.py"):
    sys.argv[1] = "gloo"
    sys.argv += ["-b", "256K", "-e", "1M", "-n", "2"]
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"].lstrip("=")
"""
_ASK = """\
import json, sys, sysconfig
paths = sysconfig.get_paths()
print(json.dumps([sys.base_prefix, paths["stdlib"], paths["purelib"], sys._base_executable]))
"""
_UNUSED = re.compile(
    r"/(test|idlelib|site-packages|config-[^/]*|ensurepip|lib2to3)$|\.opt-\d\.pyc$"
)
#: Plays `aws eks get-token`. Its tokens are always about to expire, so it is asked again and again.
_GET_TOKEN = """\
#!/bin/sh
printf '{"apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential",
  "status": {"token": "%s", "expirationTimestamp": "2020-01-01T00:00:00Z"}}' "$TOKEN"
"""


def _bare_image():
    """sh, coreutils, Python and a canned node: no awk, grep, sed, gzip, ip or setsid.

    Returns the tar file, and the folder of packages with the place to mount it.
    """
    prefix, stdlib, packages, python = json.loads(fetch.run(fetch.torch_python(), "-c", _ASK))
    home = f"usr/local/lib/{Path(stdlib).name}"

    def build(folder):
        root = folder / "root"
        listed = fetch.run("dpkg", "--listfiles", "coreutils").split()
        programs = [Path(p) for p in listed if re.search(r"/bin/[^/]+$", p)] + [Path("/bin/sh")]
        files = {f"bin/{program.name}": program for program in programs}
        files["usr/local/bin/python3"] = python
        loaded = [*files.values(), *Path(stdlib).glob("lib-dynload/*.so")]
        loaded += Path(packages).glob("torch/lib/*.so")
        listing = subprocess.run(["ldd", *loaded], capture_output=True, text=True).stdout
        for path in set(re.findall(r"(/\S+) \(0x", listing)):
            if not path.startswith(packages):
                files[f"lib/{Path(path).name}" if path.startswith(prefix) else path[1:]] = path
        for name, source in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, root / name)
        shutil.copytree(
            stdlib,
            root / home,
            ignore=lambda parent, names: [n for n in names if _UNUSED.search(f"/{n}")],
        )
        (root / home / "sitecustomize.py").write_text(_SITE)
        (root / "tmp").mkdir()
        _add_node(root)
        with tarfile.open(folder / "layer.tar", "w") as tar:
            tar.add(root, ".")
        image._pack(folder / "image.tar", folder / "layer.tar")
        shutil.rmtree(root)
        (folder / "layer.tar").unlink()

    key = (python, _SITE, *map(inspect.getsource, (_bare_image, _add_node, Node)))
    return fetch.cached("pod-image", key, build) / "image.tar", packages, f"/{home}/site-packages"


def _add_node(root):
    """As a pod sees it: no kernel log, no DMI and no EFA counters."""
    node = Node(root / "node", TYPE)
    (node.root / "bin/nvidia-smi").rename(root / "bin/nvidia-smi")
    counters = (f"sys/class/infiniband/{device}/ports" for device in node.devices)
    for path in ("bin", "proc", "sys/devices", "usr/local", "opt/amazon/openmpi", *counters):
        node.remove(path)
    node.link("proc", "/proc")
    node.link("dev", "/dev")
    node.answer("samples", node.samples)


class Cluster:
    """Its own user is an administrator. `efalaunch` runs under the role in examples/."""

    def __init__(self):
        if reason := jail.trouble():
            fetch.unavailable(reason)
        self._kubectl = fetch.conda("kubernetes-client=1.34") / "bin/kubectl"
        servers = fetch.conda("kubernetes-server=1.34", "etcd")
        runtime = fetch.debian("containerd", "runc", "containernetworking-plugins")
        tar, packages, place = _bare_image()
        # The jail's root may be unable to reach pytest's folders, or the cache.
        self.folder = Path(tempfile.mkdtemp(prefix="kubernetes-"))
        self.folder.chmod(0o755)
        self._write_files(runtime, place)
        shutil.copy(tar, self.folder / "image.tar")
        jail.give(self.folder)
        lend = ["unshare", "--mount", "sh", "-ec", _LEND, "sh", servers, runtime, packages]
        path = f"{self.folder}/servers/bin:{self.folder}/runtime/usr/bin:{jail.PATH}"
        self._jail = subprocess.Popen(
            [*lend, *jail.jailed("sh", "-ec", _START, "sh", *NODES)],
            cwd=self.folder,
            env={"PATH": path, "HOME": "/run"},
        )

    def _write_files(self, runtime, place):
        spec = json.loads(fetch.run(runtime / "usr/bin/ctr", "oci", "spec"))
        bind = {"destination": place, "source": f"{self.folder}/packages", "options": ["rbind"]}
        spec["mounts"].append(bind | {"type": "bind"})
        spec["process"]["env"] = ["EFALAUNCH_NODE_ROOT=/node"]
        del spec["process"]["rlimits"], spec["linux"]["cgroupsPath"], spec["linux"]["resources"]
        audit = {"level": "Metadata", "users": ["system:serviceaccount:efalaunch:efalaunch"]}
        files = {
            "tokens": "admin,admin,1,system:masters\nnobody,nobody,2,nobody\n",
            "namespace": "efalaunch",
            "node.sh": _NODE,
            "get-token": _GET_TOKEN,
            "spec.json": spec,
            "audit.json": {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [audit]},
        }
        for number, node in enumerate(NODES, 1):
            addresses = {"type": "host-local", "subnet": f"198.18.{number}.0/24"}
            plugin = {"type": "ptp", "ipam": addresses | {"routes": [{"dst": "198.18.0.0/16"}]}}
            network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [plugin]}
            files[f"{node}/cni/pods.conflist"] = network
            files[f"{node}/kubelet.json"] = _KUBELET | {"port": 10300 + number}
            files[f"{node}/containerd.toml"] = _CONTAINERD.format(
                tag=image.TAG, folder=self.folder, node=node
            )
        for name, content in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content)
            (self.folder / name).write_text(text)
        (self.folder / "get-token").chmod(0o755)
        self.kubeconfig("admin", {"token": "admin"})

    def kubeconfig(self, name, user):
        cluster = {"server": SERVER, "certificate-authority": "certs/apiserver.crt"}
        cluster["tls-server-name"] = "kubernetes"
        context = {"cluster": "test", "user": name, "namespace": "efalaunch"}
        document = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": context}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": user}],
        }
        (self.folder / name).write_text(json.dumps(document))

    def wait_until_ready(self):
        def answers():
            return (self.folder / "certs/apiserver.crt").exists() and self.kubectl(
                "get", "--raw=/readyz", check=False
            )

        self.wait_for(answers, "the API server")
        (self.folder / "ready").touch()
        self.kubectl("apply", "--validate=false", "-f", ROLE)
        # This is the controller manager's work, and nothing else needs that.
        self.kubectl("create", "serviceaccount", "default")
        token = self.kubectl("create", "token", "efalaunch", "--duration=2h").strip()
        (self.folder / "token").write_text(token)
        program = {"command": "./get-token", "env": [{"name": "TOKEN", "value": token}]}
        program["apiVersion"] = "client.authentication.k8s.io/v1beta1"
        self.kubeconfig("user", {"exec": program})
        self.wait_for(lambda: self.kubectl("get", "nodes").count(" Ready") == len(NODES), "nodes")
        devices = {"nvidia.com/gpu": "1", "vpc.amazonaws.com/efa": "1"}
        status = json.dumps({"status": {"capacity": devices, "allocatable": devices}})
        self.kubectl("patch", "nodes", *NODES, "--subresource=status", "-p", status)
        self.kubectl("label", "nodes", "--all", f"node.kubernetes.io/instance-type={TYPE}")

    def wait_for(self, condition, what):
        """Each kubectl takes CPU from the cluster that it waits for, so this pauses between."""

        def met():
            assert self._jail.poll() is None, "the jail has ended"
            return condition() or time.sleep(0.5)

        return wait_for(met, what, 600)

    def inside(self, *argv):
        """A command line that runs in the jail's network, with this machine's files and user."""
        pid = self._jail.pid
        child = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0]
        return [shutil.which("nsenter"), f"--net=/proc/{child}/ns/net", *map(str, argv)]

    def environment(self, user):
        return {"KUBECONFIG": str(self.folder / user), "HOME": str(self.folder), "PATH": jail.PATH}

    def kubectl(self, *words, input=None, check=True):
        done = subprocess.run(
            self.inside(self._kubectl, *words),
            input=input and json.dumps(input),
            env=self.environment("admin"),
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0 or not check, done.stderr
        return "" if done.returncode else done.stdout

    def create(self, *items):
        listed = {"kind": "List", "apiVersion": "v1", "items": items}
        self.kubectl("create", "--validate=false", "-f-", input=listed)

    def pods(self):
        ours = "--selector=app.kubernetes.io/managed-by=efalaunch"
        return json.loads(self.kubectl("get", "pods", "-A", ours, "-o", "json"))["items"]

    def python(self, *words):
        """Start this project's Python, under the role."""
        return subprocess.Popen(
            self.inside(sys.executable, *words),
            env=self.environment("user") | {"EFALAUNCH_STATE_DIR": str(self.folder / "state")},
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def requests(self):
        """What has been asked under the role, as (verb, resource)."""
        events = map(json.loads, (self.folder / "audit.log").read_text().splitlines())
        asked = (event for event in events if event["stage"] == "RequestReceived")
        return [
            (e["verb"], e["objectRef"].get("subresource") or e["objectRef"]["resource"])
            for e in asked
        ]

    def close(self):
        self._jail.kill()
        self._jail.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
