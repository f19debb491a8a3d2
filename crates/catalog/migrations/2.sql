-- This only adds tables, so the release before it goes on working beside it.

-- A sandbox's record, as JSON. It goes when the sandbox is forgotten.
CREATE TABLE activity (
    sandbox_id TEXT PRIMARY KEY,
    record TEXT NOT NULL
);

CREATE TABLE checkpoints (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    -- JSON: what its sandboxes were selected by.
    metadata TEXT NOT NULL,
    idempotency_key TEXT,
    created_at BIGINT NOT NULL,
    sandbox_count BIGINT NOT NULL,
    -- Null once it is whole. Until then no client sees it, and it is given up at this time.
    expires_at BIGINT
);
CREATE UNIQUE INDEX whole_checkpoints_by_name ON checkpoints (name) WHERE expires_at IS NULL;
CREATE INDEX checkpoints_by_time ON checkpoints (created_at, id);

-- Its row of `builds` has no template and no sandbox, so no list shows it, and an earlier release keeps its snapshot.
CREATE TABLE checkpoint_members (
    checkpoint_id TEXT NOT NULL REFERENCES checkpoints,
    sandbox_id TEXT NOT NULL,
    snapshot_id TEXT NOT NULL UNIQUE REFERENCES builds,
    -- JSON: the sandbox as it was.
    sandbox TEXT NOT NULL,
    PRIMARY KEY (checkpoint_id, sandbox_id)
);

CREATE TABLE labels (
    template_id TEXT NOT NULL REFERENCES templates ON DELETE CASCADE,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (template_id, name)
);

-- How often a template, or a snapshot without a name, has been started.
CREATE TABLE starts (
    source TEXT PRIMARY KEY,
    total BIGINT NOT NULL,
    used_at BIGINT NOT NULL
);

-- The names by which clients have started images, and the cached steps that those led to.
CREATE TABLE started_images (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    input TEXT NOT NULL REFERENCES cached_steps ON DELETE CASCADE,
    -- That of the step with its saved memory, which it may yet earn.
    warm_input TEXT NOT NULL,
    total BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    used_at BIGINT NOT NULL,
    expires_at BIGINT,
    UNIQUE (name, input)
);
CREATE INDEX started_images_by_input ON started_images (input);

-- A list of images that the nodes work through.
CREATE TABLE pulls (
    id TEXT PRIMARY KEY,
    -- Of the request, less its logins.
    digest TEXT NOT NULL,
    -- JSON: the request, less its images. It loses its logins when the pull ends.
    settings TEXT NOT NULL,
    total BIGINT NOT NULL,
    ready BIGINT NOT NULL,
    failed BIGINT NOT NULL,
    asked_at BIGINT NOT NULL
);

CREATE TABLE pull_images (
    pull_id TEXT NOT NULL REFERENCES pulls ON DELETE CASCADE,
    position BIGINT NOT NULL,
    image TEXT NOT NULL,
    name TEXT NOT NULL,
    -- The name without any tag.
    template TEXT NOT NULL,
    registry TEXT NOT NULL,
    -- waiting, running, ready or failed
    status TEXT NOT NULL,
    node TEXT,
    attempts BIGINT NOT NULL,
    not_before BIGINT NOT NULL,
    error TEXT,
    PRIMARY KEY (pull_id, position)
);
CREATE INDEX pull_images_by_turn ON pull_images (status, registry, not_before, position);

-- The registries that images wait for. One that has asked for fewer requests is left alone until its time.
CREATE TABLE pull_registries (
    registry TEXT PRIMARY KEY,
    not_before BIGINT NOT NULL
);
