-- JSON: the network, the retention and the other things that a client chose.
ALTER TABLE sandboxes ADD COLUMN options TEXT NOT NULL DEFAULT '{}';
-- JSON: the latest events of its life.
ALTER TABLE sandboxes ADD COLUMN history TEXT NOT NULL DEFAULT '[]';
-- The code of why it ended.
ALTER TABLE sandboxes ADD COLUMN ending TEXT;
ALTER TABLE sandboxes ADD COLUMN paused_with_memory BIGINT NOT NULL DEFAULT 1;

-- These two follow from the others, and exist to be searched.
ALTER TABLE sandboxes ADD COLUMN idempotency_key TEXT;
ALTER TABLE sandboxes ADD COLUMN expires_at BIGINT;
CREATE INDEX sandboxes_by_idempotency_key ON sandboxes (idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX sandboxes_by_expiry ON sandboxes (expires_at) WHERE expires_at IS NOT NULL;
