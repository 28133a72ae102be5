"""Runs pytest in a virtual machine that has two Soft-RoCE devices, and this machine's files.

    python -m tests.verbs.guest FOLDER [pytest's arguments]

FOLDER keeps Debian's kernel, which is unpacked and not installed. The guest has no network to the
outside, and can write only to its own memory.
"""

import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

PACKAGES = ["qemu-system-x86", "busybox-static", "ibverbs-providers", "iproute2", "libfabric-dev"]
MODULES = "virtio_pci 9pnet_virtio 9p crc32_generic veth rdma_rxe rdma_ucm ib_uverbs"

DEADLINE_SECONDS = 3600

# The guest's last line. QEMU's own exit status says nothing of the tests.
VERDICT = "The tests' exit status: "


def output_of(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout


def install_packages():
    def is_installed(package):
        query = ["dpkg-query", "--show", "--showformat", "${db:Status-Status}", package]
        return subprocess.run(query, capture_output=True).stdout == b"installed"

    if missing := [package for package in PACKAGES if not is_installed(package)]:
        apt = [*["sudo"] * (os.geteuid() != 0), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get"]
        output_of(*apt, "update", "-qq")
        output_of(*apt, "install", "-y", "-qq", "--no-install-recommends", *missing)


def unpack_kernel(folder):
    """Returns the path of its image."""
    if not (folder / "boot").exists():
        needs = output_of("apt-cache", "depends", "linux-image-amd64", text=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            output_of(
                "apt-get", "download", "-qq", re.findall(r"linux-image-\d\S+", needs)[0], cwd=work
            )
            output_of("dpkg-deb", "--extract", next(Path(work).glob("*.deb")), f"{work}/kernel")
            Path(work, "kernel").rename(folder)
    return next(folder.glob("boot/vmlinuz-*"))


def with_dependencies(kernel, names):
    """Each module's code, in an order for loading. One that is built in has no file."""
    files = {path.name.split(".")[0].replace("-", "_"): path for path in kernel.rglob("*.ko*")}
    ordered = {}

    def add(name):
        if name in files and name not in ordered:
            code = files[name].read_bytes()
            code = lzma.decompress(code) if files[name].suffix == ".xz" else code
            for other in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
                add(other.replace("-", "_"))
            ordered[name] = code

    for name in names:
        add(name)
    return ordered


def make_ram_disk(root, kernel, command):
    shutil.copy(shutil.which("busybox"), root)
    shutil.copy(Path(__file__).with_name("init.sh"), root / "init")
    (root / "init").chmod(0o755)
    (root / "modules").mkdir()
    for place, (name, code) in enumerate(with_dependencies(kernel, MODULES.split()).items()):
        (root / f"modules/{place:02}-{name}.ko").write_bytes(code)
    script = (
        f"cd {shlex.quote(os.getcwd())} && {shlex.join(command)}; echo {shlex.quote(VERDICT)}$?"
    )
    (root / "command").write_text(script)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    return output_of("busybox", "cpio", "-o", "-H", "newc", input=names.encode(), cwd=root)


def boot(image, ram_disk):
    """Shows the console, and returns the tests' exit status."""
    share = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
    command = [
        *["qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "3G"],
        *["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot", "-virtfs", share],
        *["-kernel", image, "-initrd", ram_disk],
        *["-append", "console=ttyS0 quiet panic=-1 mitigations=off"],
    ]
    status = 1
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as qemu:
        deadline = threading.Timer(DEADLINE_SECONDS, qemu.kill)
        deadline.start()
        try:
            for raw in qemu.stdout:
                print(line := raw.decode(errors="replace").rstrip(), flush=True)
                if line.startswith(VERDICT):
                    status = int(line.removeprefix(VERDICT))
        finally:
            deadline.cancel()
            qemu.kill()
    return status


def main(folder, *arguments):
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    install_packages()
    image = unpack_kernel(folder / "kernel")
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:hypothesispytest",
        "--color=no",
        *arguments,
    ]
    with tempfile.TemporaryDirectory(dir=folder) as root, tempfile.NamedTemporaryFile() as ram_disk:
        ram_disk.write(make_ram_disk(Path(root), folder / "kernel", pytest))
        ram_disk.flush()
        return boot(image, ram_disk.name)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
