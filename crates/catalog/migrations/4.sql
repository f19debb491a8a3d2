-- This only adds tables. The first volume closes the catalog to the first release, which would take its snapshot for
-- unused.

CREATE TABLE volumes (
    id TEXT PRIMARY KEY,
    team TEXT NOT NULL,
    name TEXT NOT NULL,
    -- What the content routes take.
    token TEXT NOT NULL,
    -- exclusive or ro
    mode TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    -- Its contents are the disk of this snapshot, which nothing else refers to.
    snapshot_id TEXT NOT NULL UNIQUE REFERENCES snapshots,
    saved_at BIGINT NOT NULL,
    -- The mount through which a sandbox wrote those contents, if one did.
    saved_by TEXT,
    -- The latest contents that the store has, for as long as it lacks the present ones.
    fallback_id TEXT REFERENCES snapshots,
    fallback_saved_at BIGINT NOT NULL,
    -- Contents between those two, which become the fallback once the store has them.
    candidate_id TEXT REFERENCES snapshots,
    candidate_saved_at BIGINT NOT NULL,
    UNIQUE (team, name)
);
CREATE INDEX volumes_by_fallback ON volumes (fallback_id) WHERE fallback_id IS NOT NULL;
CREATE INDEX volumes_by_candidate ON volumes (candidate_id) WHERE candidate_id IS NOT NULL;

-- A row counts only while its sandbox has not ended. An import may bring the sandbox before the volume.
CREATE TABLE volume_mounts (
    sandbox_id TEXT NOT NULL,
    volume_id TEXT NOT NULL,
    mount_id TEXT NOT NULL,
    is_writer BIGINT NOT NULL,
    PRIMARY KEY (sandbox_id, volume_id)
);
CREATE INDEX volume_mounts_by_volume ON volume_mounts (volume_id, is_writer);
