"""What the released code is asked to store."""

RELEASE = "e661a25"
SHARDED = {
    "tp": {"mesh": "tp=2"},
    "fsdp": {"mesh": "fsdp=2"},
    "pp": {"mesh": "pp=2"},
    "ring": {"mesh": "cp=2", "cp_attention": "ring"},
    "ulysses": {"mesh": "cp=2", "cp_attention": "all-to-all"},
    "grid": {"mesh": "row=2,col=2"},
}
TRAINING = {"data": "data.npz", "loss": "causal-lm", "lr": 0.01, "batch_size": 5, "steps": 6}
