import pytest

from speedtrap.worker import host


def arm(part, variant="0x0", revision=1, maker="0x41"):
    return (
        f"processor\t: 0\nBogoMIPS\t: 2100.00\nFeatures\t: fp asimd\nCPU implementer\t: {maker}\nCPU architecture: 8\n"
        f"CPU variant\t: {variant}\nCPU part\t: {part}\nCPU revision\t: {revision}\n\n"
    )


@pytest.mark.parametrize(
    ("cpuinfo", "model"),
    [
        (arm("0xd0c", "0x3") * 64, "Neoverse-N1 r3p1"),
        ("model name\t: ARMv8 Processor rev 1 (v8l)\n" + arm("0xd40", "0x1"), "Neoverse-V1 r1p1"),
        (arm("0xd4f", revision=0), "Neoverse-V2 r0p0"),
        (arm("0x001", maker="0x46"), "Arm core 0x001 by 0x46 r0p1"),
        (arm("0xd87") + arm("0xd85"), "Arm core 0xd85 by 0x41 r0p1 + Arm core 0xd87 by 0x41 r0p1"),
        ("cpu family\t: 6\nmodel\t\t: 143\nmodel name\t: Intel(R) Xeon(R)\ncpu MHz\t\t: 2100\n", "Intel(R) Xeon(R)"),
        ("processor\t: 0\ncpu\t\t: POWER9, altivec supported\n", "POWER9, altivec supported"),
    ],
)
def test_kinds_of_processor_are_told_apart(monkeypatch, cpuinfo, model):
    monkeypatch.setattr(host.sys, "platform", "linux")
    monkeypatch.setattr(host, "_read", lambda _: cpuinfo)
    assert host.cpu_model() == model
