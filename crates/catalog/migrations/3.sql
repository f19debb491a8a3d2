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
    wanted_at BIGINT NOT NULL
);
CREATE INDEX jobs_by_template ON jobs (template_id);
CREATE INDEX jobs_by_status ON jobs (status);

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

CREATE TRIGGER job_untagged AFTER DELETE ON tags
BEGIN UPDATE jobs SET wanted_at = unixepoch() * 1000000 WHERE id = OLD.snapshot_id; END;
CREATE TRIGGER job_replaced AFTER UPDATE ON tags
BEGIN UPDATE jobs SET wanted_at = unixepoch() * 1000000 WHERE id = OLD.snapshot_id; END;
