-- The SQL is common to SQLite and PostgreSQL. Times are microseconds since 1970.

-- A snapshot lives while a build or a sandbox refers to it.
CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    manifest TEXT NOT NULL
);

CREATE TABLE snapshot_blobs (
    snapshot_id TEXT NOT NULL REFERENCES snapshots ON DELETE CASCADE,
    blob_id TEXT NOT NULL,
    PRIMARY KEY (snapshot_id, blob_id)
);
CREATE INDEX snapshot_blobs_by_blob ON snapshot_blobs (blob_id);

-- Layers made from images. A row does not keep its blob: it goes when the blob does.
CREATE TABLE conversions (
    input TEXT PRIMARY KEY,
    blob_id TEXT NOT NULL
);
CREATE INDEX conversions_by_blob ON conversions (blob_id);

CREATE TABLE templates (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    created_at BIGINT NOT NULL
);

-- A snapshot that users can start from: made from an image, or taken of the sandbox `sandbox_id`.
CREATE TABLE builds (
    snapshot_id TEXT PRIMARY KEY REFERENCES snapshots,
    template_id TEXT REFERENCES templates,
    sandbox_id TEXT,
    created_at BIGINT NOT NULL
);
CREATE INDEX builds_by_template ON builds (template_id);
CREATE INDEX builds_by_sandbox ON builds (sandbox_id);
CREATE INDEX builds_of_sandboxes_by_time ON builds (created_at, snapshot_id) WHERE sandbox_id IS NOT NULL;

CREATE TABLE tags (
    template_id TEXT NOT NULL REFERENCES templates,
    tag TEXT NOT NULL,
    snapshot_id TEXT NOT NULL REFERENCES builds ON DELETE CASCADE,
    PRIMARY KEY (template_id, tag)
);
CREATE INDEX tags_by_snapshot ON tags (snapshot_id);

CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    -- running, paused or ended
    state TEXT NOT NULL,
    -- The machine that it runs on, or why it ended.
    detail TEXT NOT NULL,
    -- What it was paused as, or last started from.
    snapshot_id TEXT REFERENCES snapshots,
    template_id TEXT NOT NULL,
    alias TEXT,
    access_token TEXT NOT NULL,
    cpus BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL,
    disk_size BIGINT NOT NULL,
    -- Form-encoded between two more ampersands, so that a filter is a search for `&key=value&`.
    metadata TEXT NOT NULL,
    -- JSON
    env TEXT NOT NULL,
    -- kill, pause or pause-disk
    on_timeout TEXT NOT NULL,
    auto_resume BIGINT NOT NULL,
    started_at BIGINT NOT NULL,
    end_at BIGINT NOT NULL
);
CREATE INDEX live_sandboxes_by_start ON sandboxes (started_at, id) WHERE state <> 'ended';
CREATE INDEX sandboxes_by_state ON sandboxes (state, end_at);
CREATE INDEX sandboxes_by_snapshot ON sandboxes (snapshot_id);
