-- API keys. The one that the server is started with has the ID `server`, and its row stays when it is revoked.
CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    -- The SHA-256 of the key, in hexadecimal.
    digest TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    is_revoked BIGINT NOT NULL
);
