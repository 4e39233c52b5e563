"""PIDNet's published weights."""

from pidnet_deploy.models.architecture import Download

_OPENMMLAB = "https://download.openmmlab.com/mmsegmentation/v0.5"


def _openmmlab(variant: str, stamp: str, digest: str) -> Download:
    run = f"pidnet-{variant}_2xb6-120k_1024x1024-cityscapes"
    return Download(f"{_OPENMMLAB}/pidnet/{run}/{run}_{stamp}-{digest}.pth", digest)


DOWNLOADS = {
    "cityscapes": {
        "s": Download(
            "https://qaihub-public-assets.s3.us-west-2.amazonaws.com"
            "/qai-hub-models/models/pidnet/v2/PIDNet_S_Cityscapes_val.pt",
            "b51aa935bdb64a0779d776f38267fd49f7cce59413910abbbf0a74934b3d7c01",
        ),
        "m": _openmmlab("m", "20230301_143452", "f9bcdbf3"),
        "l": _openmmlab("l", "20230303_114514", "0783ca6b"),
    },
    "imagenet": {
        variant: Download(
            f"{_OPENMMLAB}/pretrain/pidnet/pidnet-{variant}_imagenet1k_20230306-{digest}.pth",
            digest,
        )
        for variant, digest in (("s", "715e6273"), ("m", "39893c52"), ("l", "67889109"))
    },
}
