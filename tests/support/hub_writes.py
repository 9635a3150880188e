"""The calls with which huggingface_hub writes to the Hub, for `StandIn`. Large files go by LFS, not Xet."""

import base64
import fnmatch
import hashlib
import json
import re

TOKEN = "hf_write_secret"


def is_large(path):
    return path.endswith(".arrow")


def hashes(path, data):
    """What the Hub lists for a file."""
    entry = {"oid": hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()}
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry | {"lfs": lfs} if is_large(path) else entry


def answer(site, request, body):
    """The status and the JSON for a POST or a PUT."""
    path = request.path
    if path == "/oauth/token":
        return 200, {"access_token": "renewed", "expires_in": 10**6}
    if path.startswith("/lfs/"):
        site.large_files[hashlib.sha256(body).hexdigest()] = body
        return 200, {}
    if request.headers.get("Authorization") != f"Bearer {TOKEN}":
        return 401, {"error": "Invalid username or password."}
    if path == "/api/validate-yaml":
        return 200, {}
    if path == "/api/repos/create":
        return _create(site, json.loads(body))
    repo, verb = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+?)(?:\.git)?/(\w+).*", path).groups()
    return {"settings": _settings, "preupload": _modes, "info": _links, "commit": _commit}[verb](
        site, repo, body
    )


def _create(site, asked):
    repo = f"{asked['organization']}/{asked['name']}"
    status = 409 if repo in site.repos else 200
    if status == 200:
        site.repos[repo] = {".gitattributes": b"*.arrow filter=lfs\n"}
        _settings(site, repo, json.dumps(asked))
    return status, {"url": f"{site.hub}/datasets/{repo}"}


def _settings(site, repo, body):
    site.info[repo]["private"] = json.loads(body).get("visibility") == "private"
    return 200, {}


def _modes(site, repo, body):
    ignored = site.repos[repo].get(".gitignore", b"").decode().split()
    files = [
        {
            "path": path,
            "uploadMode": "lfs" if is_large(path) else "regular",
            "shouldIgnore": any(fnmatch.fnmatch(path, pattern) for pattern in ignored),
        }
        for path in (file["path"] for file in json.loads(body)["files"])
    ]
    return 200, {"files": files}


def _links(site, repo, body):
    objects = json.loads(body)["objects"]
    for each in objects:
        if each["oid"] not in site.large_files:
            each["actions"] = {"upload": {"href": f"{site.cdn}/lfs/{each['oid']}?Signature=cdn-secret"}}
    return 200, {"objects": objects}


def _commit(site, repo, body):
    header, *changes = map(json.loads, body.splitlines())
    if header["value"].get("parentCommit") not in (None, site.commit(repo)):
        return 412, {"error": "A commit has happened since."}
    files = site.repos[repo]
    for kind, value in ((each["key"], each["value"]) for each in changes):
        if kind == "deletedFile":
            del files[value["path"]]
        else:
            is_lfs = kind == "lfsFile"
            files[value["path"]] = (
                site.large_files[value["oid"]] if is_lfs else base64.b64decode(value["content"])
            )
    site.history[repo].append(dict(files))
    return 200, {"commitUrl": f"{site.hub}/datasets/{repo}/commit/0", "commitOid": site.commit(repo)}
