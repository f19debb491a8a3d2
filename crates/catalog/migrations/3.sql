-- This only adds tables, indexes and last columns, so the first release goes on working beside it until teams are used.
--
-- Names that are unique in a table are stored as `team:name`, except for the default team's.

CREATE TABLE teams (
    name TEXT PRIMARY KEY,
    -- JSON
    quota TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

ALTER TABLE api_keys ADD COLUMN team TEXT NOT NULL DEFAULT 'default';
-- admin, member or read-only
ALTER TABLE api_keys ADD COLUMN role TEXT NOT NULL DEFAULT 'admin';

-- A build, a cached step and a checkpoint's member belong to the team of their snapshot.
ALTER TABLE snapshots ADD COLUMN team TEXT NOT NULL DEFAULT 'default';
CREATE INDEX snapshots_by_team ON snapshots (team, id);

ALTER TABLE templates ADD COLUMN team TEXT NOT NULL DEFAULT 'default';
ALTER TABLE templates ADD COLUMN is_public BIGINT NOT NULL DEFAULT 0;
CREATE INDEX templates_by_team ON templates (team, name);
CREATE INDEX public_templates ON templates (name) WHERE is_public <> 0;

-- The sandboxes that are not the default team's. This follows from their column `env`, and exists to be searched. A further
-- column of `sandboxes` would fail the statements that running nodes of the first release have prepared.
CREATE TABLE sandbox_teams (
    sandbox_id TEXT PRIMARY KEY,
    team TEXT NOT NULL,
    -- Not 0 while it is running or moving, and after it was lost with its node.
    is_active BIGINT NOT NULL
);
CREATE INDEX sandboxes_by_team ON sandbox_teams (team, is_active);

ALTER TABLE checkpoints ADD COLUMN team TEXT NOT NULL DEFAULT 'default';
ALTER TABLE pulls ADD COLUMN team TEXT NOT NULL DEFAULT 'default';

-- The part of a quota that a sandbox has taken while its guest starts. Its row in `sandboxes` then takes over.
CREATE TABLE reservations (
    sandbox_id TEXT PRIMARY KEY,
    team TEXT NOT NULL,
    cpus BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL,
    node TEXT NOT NULL
);
CREATE INDEX reservations_by_team ON reservations (team);

-- The times for which sandboxes ran at one size. What a running one has used since is only in `sandboxes`.
CREATE TABLE spans (
    sandbox_id TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    end_at BIGINT NOT NULL,
    team TEXT NOT NULL,
    cpus BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL,
    -- As in `sandboxes`.
    metadata TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, started_at)
);
CREATE INDEX spans_by_end ON spans (end_at, sandbox_id);
CREATE INDEX spans_by_team ON spans (team, end_at, sandbox_id);

-- What each team took of the store, from each time at which that was found to have changed.
CREATE TABLE storage_samples (
    team TEXT NOT NULL,
    measured_at BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    PRIMARY KEY (team, measured_at)
);

CREATE TABLE audit (
    asked_at BIGINT NOT NULL,
    id TEXT NOT NULL,
    key_id TEXT NOT NULL,
    team TEXT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    -- 0 if the client left before the reply.
    status BIGINT NOT NULL,
    is_administrative BIGINT NOT NULL,
    PRIMARY KEY (asked_at, id)
);
CREATE INDEX audit_by_subject ON audit (subject, asked_at, id);
CREATE INDEX audit_by_key ON audit (key_id, asked_at, id);
CREATE INDEX audit_by_team ON audit (team, asked_at, id);

CREATE TABLE secrets (
    id TEXT PRIMARY KEY,
    team TEXT NOT NULL,
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    -- Names the key that the value and any random placeholder are encrypted with.
    key_id TEXT NOT NULL,
    value TEXT NOT NULL,
    placeholder TEXT,
    -- The SHA-256 of the random placeholder, by which a request finds the secret.
    placeholder_digest TEXT UNIQUE,
    -- JSON
    metadata TEXT NOT NULL,
    -- The key and the digest of the request that made it, if that had a key.
    idempotency TEXT,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    UNIQUE (team, name)
);
