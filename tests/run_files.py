import os


def journal_files(directory):
    """Without the watchdog's looks, which are there only if the machine has stalled a thread."""
    return [entry for entry in os.scandir(directory) if ".looks" not in entry.name]
