-- The SQL is common to SQLite and PostgreSQL. Times are microseconds since 1970.
-- A column `node` has an ID from `nodes` or, in SQLite, `local`.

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

-- Where a blob is kept besides its maker's disk, as JSON. A row goes when nothing needs the blob.
CREATE TABLE locations (
    blob_id TEXT PRIMARY KEY,
    location TEXT NOT NULL
);

-- The blobs that a cluster's nodes are reading from their locations, whether or not a snapshot lists them.
CREATE TABLE holds (
    blob_id TEXT NOT NULL,
    node TEXT NOT NULL,
    PRIMARY KEY (blob_id, node)
);
CREATE INDEX holds_by_node ON holds (node);

-- The snapshots whose roots in the store are behind the catalog: new, renamed, paused as, resumed or deleted.
CREATE TABLE unstored (
    snapshot_id TEXT PRIMARY KEY,
    -- New at each change, so that a change made while a root is being written is not taken for done.
    changes BIGINT NOT NULL,
    -- The one that writes the root, and has any blobs that have no location yet.
    node TEXT NOT NULL
);
CREATE INDEX unstored_by_node ON unstored (node);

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

-- A build that a client asked for. Once it is ready, `builds` has a row with the same ID, which this one keeps.
CREATE TABLE jobs (
    id TEXT PRIMARY KEY,
    template_id TEXT NOT NULL REFERENCES templates,
    -- waiting, building, ready or error
    status TEXT NOT NULL,
    -- What it was asked to be tagged with, separated by spaces.
    tags TEXT NOT NULL,
    cpus BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL,
    failure TEXT,
    failed_step TEXT,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    -- When it last changed or had a tag. It expires some time after that.
    wanted_at BIGINT NOT NULL,
    node TEXT
);
CREATE INDEX jobs_by_template ON jobs (template_id);
CREATE INDEX jobs_by_status ON jobs (status, node);

CREATE TABLE job_logs (
    job_id TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
    position BIGINT NOT NULL,
    -- JSON
    entry TEXT NOT NULL,
    PRIMARY KEY (job_id, position)
);

-- The disk that a build step made. Its row of `builds` has no template and no sandbox, so no list shows it.
CREATE TABLE cached_steps (
    input TEXT PRIMARY KEY,
    snapshot_id TEXT NOT NULL REFERENCES builds ON DELETE CASCADE,
    used_at BIGINT NOT NULL
);
CREATE INDEX cached_steps_by_snapshot ON cached_steps (snapshot_id);
CREATE INDEX cached_steps_by_use ON cached_steps (used_at);

CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    -- running, paused, ended, or moving: paused on its way to another node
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
    end_at BIGINT NOT NULL,
    -- JSON: the network, the retention and the other things that a client chose.
    options TEXT NOT NULL,
    -- JSON: the latest events of its life.
    history TEXT NOT NULL,
    -- The code of why it ended.
    ending TEXT,
    paused_with_memory BIGINT NOT NULL,
    -- These two follow from the others, and exist to be searched.
    idempotency_key TEXT,
    expires_at BIGINT,
    -- The only one that may change the row. If there is none, any may claim it.
    node TEXT,
    -- Grows whenever it is claimed, or taken from its node.
    generation BIGINT NOT NULL
);
CREATE INDEX live_sandboxes_by_start ON sandboxes (started_at, id) WHERE state <> 'ended';
CREATE INDEX sandboxes_by_state ON sandboxes (state, end_at);
CREATE INDEX sandboxes_by_snapshot ON sandboxes (snapshot_id);
CREATE INDEX sandboxes_by_node ON sandboxes (node, state) WHERE node IS NOT NULL;
CREATE UNIQUE INDEX sandboxes_by_idempotency_key ON sandboxes (idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX sandboxes_by_expiry ON sandboxes (expires_at) WHERE expires_at IS NOT NULL;

-- API keys. The one that the server is started with has the ID `server`, and its row stays when it is revoked.
CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    -- The SHA-256 of the key, in hexadecimal.
    digest TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    is_revoked BIGINT NOT NULL
);

CREATE TABLE nodes (
    id TEXT PRIMARY KEY,
    -- live; lost, once its lease has expired; gone, once its sandboxes have been taken from it
    state TEXT NOT NULL,
    -- Changes when its sandboxes are taken from it.
    epoch BIGINT NOT NULL,
    -- Counts the renewals of its lease. Gateways time them by their own clocks.
    beats BIGINT NOT NULL,
    renewed_at BIGINT NOT NULL,
    -- Whether an operator has asked for it to be drained.
    is_cordoned BIGINT NOT NULL,
    -- JSON
    report TEXT NOT NULL
);

-- The snapshots and images that nodes have started lately, and so probably cache.
CREATE TABLE warm (
    source TEXT NOT NULL,
    node TEXT NOT NULL REFERENCES nodes ON DELETE CASCADE,
    used_at BIGINT NOT NULL,
    PRIMARY KEY (source, node)
);
CREATE INDEX warm_by_node ON warm (node, used_at);

-- What all of a cluster's processes must agree on, such as their secret.
CREATE TABLE facts (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);
