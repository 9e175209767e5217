"""Key files."""


def key_file(path, content, mode=0o600):
    path.write_bytes(content)
    path.chmod(mode)
    return str(path)
