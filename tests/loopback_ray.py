"""The settings under which a local Ray cluster talks to nothing but this machine's loopback."""


def environment(home):
    """Set these before `import ray`. `home` is an empty directory."""
    # Without this file Ray asks the clouds' metadata services where it is, even with reporting off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, on any system: use 127.0.0.1, and look for no other address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
