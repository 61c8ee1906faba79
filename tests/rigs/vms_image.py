"""The files that make this machine's /usr and /etc look, to a guest, like those of an Ubuntu cloud image."""

import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tests.rigs.servers import AS_ROOT, ENVIRONMENT, installing, unavailable

HERE = Path(__file__).parent
LAYER = Path(os.environ.get("VM_RIG_PREFIX", "/opt/skyops-vm-rig")) / "layer-2"
BARE = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
PACKAGES = ["openssh-server", "sudo", "curl", "e2fsprogs", "fuse3", "rclone", "busybox-static", "bash-static"]
TOOLS = ["ip", "nsenter", "ssh-keygen"]  # run outside the guests
MERGED = ["bin", "sbin", "lib", "lib64"]
FOLDERS = "dev proc sys run tmp usr etc home/ubuntu/.ssh root mnt opt srv var/log var/tmp var/lib/docker var/lib/cloud"
HIDDEN = "usr/local etc/ssh etc/sudoers.d etc/profile.d etc/systemd/system etc/pam.d"
PERMIT = "".join(f"{kind} required pam_permit.so\n" for kind in ("auth", "account", "session"))

FILES = {
    "etc/passwd": """\
root:*:0:0:root:/root:/bin/bash
sshd:*:101:65534::/run/sshd:/usr/sbin/nologin
nobody:*:65534:65534:nobody:/nonexistent:/usr/sbin/nologin
ubuntu:*:1000:1000:Ubuntu:/home/ubuntu:/bin/bash
""",
    "etc/group": "root:x:0:\ntty:x:5:\ndisk:x:6:\nsudo:x:27:ubuntu\nubuntu:x:1000:\nnogroup:x:65534:\n",
    "etc/shadow": "",
    "etc/gshadow": "",
    "etc/fstab": "",
    "etc/environment": "",
    "etc/fuse.conf": "",
    "etc/bash.bashrc": "",
    "etc/profile": 'for each in /etc/profile.d/*.sh; do [ ! -r "$each" ] || . "$each"; done\nunset each\n',
    "etc/resolv.conf": "nameserver 127.0.0.53\n",
    "etc/pam.d/other": PERMIT,
    "etc/sudoers": f"""\
Defaults env_reset, !fqdn, !syslog, secure_path="{BARE["PATH"]}"
root ALL=(ALL:ALL) ALL
%sudo ALL=(ALL:ALL) NOPASSWD:ALL
@includedir /etc/sudoers.d
""",
    "etc/ssh/sshd_config": f"""\
HostKey /etc/ssh/ssh_host_ed25519_key
AuthorizedKeysFile .ssh/authorized_keys /run/rig/keys/%u
AuthenticationMethods publickey
KexAlgorithms curve25519-sha256
UsePAM no
PrintMotd no
PrintLastLog no
SetEnv PATH={BARE["PATH"]}
Subsystem sftp internal-sftp
""",
    "etc/ssh/ssh_config": "",
}
PROGRAMS = {
    "usr/bin/systemctl": (HERE / "vms_systemctl.sh").read_text(),
    "usr/bin/docker": (HERE / "vms_docker.sh").read_text(),
    "usr/sbin/poweroff": '#!/bin/sh\nexec /usr/bin/systemctl poweroff "$@"\n',
} | {f"usr/sbin/{name}": f'#!/bin/sh\nexec /usr/bin/systemctl {name} "$@"\n' for name in ("halt", "reboot", "shutdown")}


def _run(*words):
    env = ENVIRONMENT | BARE
    return subprocess.run(words, env=env, check=True, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout


def _unpack(folder):
    """Packages that the machine lacks are not installed on it, so that it gains no sudo and no service."""
    layer, archives = folder / "layer", folder / "archives"
    for each in (archives / "partial", layer / "etc", *(layer / "usr" / name for name in MERGED)):
        each.mkdir(parents=True)
    for name in MERGED:
        (layer / name).symlink_to(f"usr/{name}")
    apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300", "-o", f"Dir::Cache::archives={archives}"]
    _run(*apt, "update")
    _run(*apt, "install", "-y", "--download-only", "--no-upgrade", "--no-install-recommends", *PACKAGES)
    for package in archives.glob("*.deb"):
        script = 'dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$2"'
        _run("bash", "-o", "pipefail", "-c", script, "-", package, layer)
    for helper in layer.glob("usr/bin/fusermount3"):  # as its package's own script would
        helper.chmod(0o4755)
    _container_image(layer)
    layer.rename(LAYER)


def _container_image(layer):
    root = layer / "usr/share/rig/busybox"
    for name in ("bin", "etc", "tmp", "root", "usr", "proc", "sys", "dev"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    (root / "usr/bin").symlink_to("../bin")
    for name, source in {"busybox": "busybox", "bash": "bash-static"}.items():
        shutil.copy(shutil.which(source, path=f"{layer}/usr/bin:{BARE['PATH']}"), root / "bin" / name)
    for applet in set(_run(root / "bin/busybox", "--list").split()) - {"busybox", "bash"}:
        (root / "bin" / applet).symlink_to("busybox")
    (root / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/bash\n")
    (root / "etc/group").write_text("root:x:0:\n")


@cache
def _obstacle():
    if not AS_ROOT:
        return "stand-in VMs need root"
    if missing := [name for name in ("apt-get", "unshare", *TOOLS) if not shutil.which(name, path=BARE["PATH"])]:
        return f"stand-in VMs need {', '.join(missing)}"
    try:
        _run("unshare", "--net", "--mount", "--pid", "--fork", "ip", "link", "add", "probe", "type", "bridge")
        LAYER.parent.mkdir(parents=True, exist_ok=True)
        with installing(), tempfile.TemporaryDirectory(dir=LAYER.parent) as folder:
            if not LAYER.exists():
                _unpack(Path(folder))
    except subprocess.CalledProcessError as error:
        return f"the VM rig could not be set up: {error.stderr.strip()[-500:]}"
    return None


def require():
    if reason := _obstacle():
        unavailable(reason)


def lay_out(folder, name, address):
    """A new guest's disk: `root`, and in `upper` what it changes of /usr and /etc."""
    root, upper = folder / "root", folder / "upper"
    for each in FOLDERS.split():
        (root / each).mkdir(parents=True)
    for each in MERGED:
        (root / each).symlink_to(f"usr/{each}")
    (root / "var/run").symlink_to("/run")
    (root / "var/tmp").chmod(0o1777)
    for each, owner, mode in (("root", 0, 0o700), ("home/ubuntu", 1000, 0o750), ("home/ubuntu/.ssh", 1000, 0o700)):
        os.chown(root / each, owner, owner)
        (root / each).chmod(mode)
    for each in HIDDEN.split():
        (upper / each).mkdir(parents=True)
        os.setxattr(upper / each, "trusted.overlay.opaque", b"y")
    for each in (
        "upper/usr/bin",
        "upper/usr/sbin",
        "upper/usr/local/bin",
        "upper/usr/local/sbin",
        "work/usr",
        "work/etc",
    ):
        (folder / each).mkdir(parents=True)
    names = {"etc/hostname": f"{name}\n", "etc/hosts": f"127.0.0.1 localhost\n{address} {name}\n"}
    names["etc/hosts"] += "169.254.169.254 metadata.google.internal metadata\n"
    for path, text in (FILES | names | PROGRAMS).items():
        (upper / path).write_text(text)
        (upper / path).chmod(0o755 if path in PROGRAMS else 0o440 if path == "etc/sudoers" else 0o644)
    _run(
        "ssh-keygen",
        "-q",
        "-t",
        "ed25519",
        "-N",
        "",
        "-C",
        f"root@{name}",
        "-f",
        upper / "etc/ssh/ssh_host_ed25519_key",
    )
