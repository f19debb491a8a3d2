//! Secrets. Their values and their random placeholders are only ever stored encrypted.

use aenv_api::{
    secret::{ID_PREFIX, Metadata, Secret},
    team::Team,
};
use jiff::Timestamp;
use sqlx::{Row, any::AnyRow};

use crate::{
    Catalog, Cursor, Idempotency, Page, Result, Vault,
    change::Change,
    query::{convert, damaged, from_json, time, to_json},
    reserve::Need,
    vault::{sha256, wrong_key},
};

pub const MOST_SECRETS: usize = 1000;
const ONE: &str = "team = $1 AND (id = $2 OR name = $2)";

/// How a header rule names a secret.
#[derive(Clone, Copy)]
pub enum SecretRef<'a> {
    Name(&'a str),
    /// What follows `v2.` in a random placeholder.
    Random(&'a str),
}

/// A secret, with its placeholder still sealed.
pub struct StoredSecret {
    /// Has no placeholder.
    pub secret: Secret,
    sealed_placeholder: Option<String>,
    idempotency: Option<String>,
}

#[non_exhaustive]
pub enum SecretCreation {
    /// By this request, or by an earlier one with its idempotency key.
    Made(Box<StoredSecret>),
    NameTaken,
    /// The idempotency key was used with another request.
    KeyTaken,
    TooMany,
}

/// What a request to make a secret has, once it has been checked.
pub struct SecretDraft<'a> {
    pub name: &'a str,
    pub value: &'a str,
    pub metadata: &'a Metadata,
    pub has_random_placeholder: bool,
    pub idempotency: Option<&'a Idempotency>,
}

fn context(part: &str, team: &Team, id: &str) -> String {
    format!("{part} of secret {id} of team {team}")
}

fn open_text(vault: &Vault, context: &str, sealed: &str) -> Result<String> {
    String::from_utf8(vault.open(context, sealed)?).map_err(|_| damaged("a secret is not text"))
}

impl StoredSecret {
    fn read(row: &AnyRow) -> Result<Self> {
        let sealed_placeholder: Option<String> = row.try_get("placeholder")?;
        let mut secret = Secret::default();
        secret.secret_id = row.try_get("id")?;
        secret.name = row.try_get("name")?;
        secret.current_version = convert(row.try_get("version")?)?;
        secret.metadata = from_json(row, "metadata")?;
        secret.created_at = time(row, "created_at")?;
        secret.updated_at = time(row, "updated_at")?;
        secret.randomized_placeholder = sealed_placeholder.is_some();
        Ok(Self { secret, sealed_placeholder, idempotency: row.try_get("idempotency")? })
    }

    /// A random one needs the vault, and is absent without it.
    pub fn placeholder(&self, team: &Team, vault: Option<&Vault>) -> Result<Option<String>> {
        let Secret { secret_id, name, .. } = &self.secret;
        let reference = match (&self.sealed_placeholder, vault) {
            (None, _) => name.clone(),
            (Some(sealed), Some(vault)) => {
                format!("v2.{}", open_text(vault, &context("placeholder", team, secret_id), sealed)?)
            }
            (Some(_), None) => return Ok(None),
        };
        Ok(Some(format!("${{e2b.secrets.{reference}}}")))
    }
}

impl Catalog {
    pub async fn put_secret(&self, vault: &Vault, draft: &SecretDraft<'_>) -> Result<SecretCreation> {
        let team = self.team();
        Ok(transact!(self, |change| change.put_secret(&team, vault, draft).await?)?.0)
    }

    /// Finds one by its ID or its name.
    pub async fn find_secret(&self, id_or_name: &str) -> Result<Option<StoredSecret>> {
        let query = sql!(format!("SELECT * FROM secrets WHERE {ONE}"), &self.team(), &id_or_name.to_ascii_lowercase());
        self.one(query, StoredSecret::read).await
    }

    /// In the order of their names.
    pub async fn secrets(&self, after: Option<Cursor>, limit: u32) -> Result<Page<StoredSecret>> {
        let query = "SELECT * FROM secrets WHERE team = $1 AND name > $2 ORDER BY name LIMIT $3";
        let after = after.map(|cursor| cursor.1).unwrap_or_default();
        let found = self.all(sql!(query, &self.team(), &after, i64::from(limit) + 1), StoredSecret::read).await?;
        Ok(Page::new(found, limit, |stored| Cursor(0, stored.secret.name.clone())))
    }

    /// Gives a secret its next version.
    pub async fn update_secret(
        &self,
        vault: &Vault,
        id_or_name: &str,
        value: &str,
        metadata: Option<&Metadata>,
    ) -> Result<Option<Secret>> {
        let Some(found) = self.find_secret(id_or_name).await? else { return Ok(None) };
        let id = &found.secret.secret_id;
        let value = vault.seal(&context("value", &self.team(), id), value.as_bytes());
        let metadata = metadata.map(to_json).transpose()?;
        let update = "UPDATE secrets SET version = version + 1, value = $2, metadata = COALESCE($3, metadata),
            updated_at = $4 WHERE id = $1 RETURNING *";
        let (updated, _) = transact!(self, |change| {
            change.require_same_key(vault).await?;
            change.one(sql!(update, id, &value, metadata.as_ref(), Timestamp::now()), StoredSecret::read).await?
        })?;
        Ok(updated.map(|stored| stored.secret))
    }

    /// Says whether there was one.
    pub async fn delete_secret(&self, id_or_name: &str) -> Result<bool> {
        let delete =
            || sql!(format!("DELETE FROM secrets WHERE {ONE}"), &self.team(), &id_or_name.to_ascii_lowercase());
        Ok(transact!(self, Need::Vital, |change| change.run(delete()).await?)?.0)
    }

    /// A secret that has a random placeholder is not found by its name.
    pub async fn secret_value(&self, vault: &Vault, reference: SecretRef<'_>) -> Result<Option<String>> {
        let team = self.team();
        let mut query = sql!("SELECT id, value FROM secrets WHERE team = $1", &team);
        match reference {
            SecretRef::Name(name) => {
                query.push("AND name = ? AND placeholder IS NULL", [name.to_ascii_lowercase().as_str().into()])
            }
            SecretRef::Random(random) => {
                query.push("AND placeholder_digest = ?", [sha256(random.as_bytes()).as_str().into()])
            }
        };
        let found: Option<(String, String)> = self.one(query, |row| Ok((row.try_get(0)?, row.try_get(1)?))).await?;
        found.map(|(id, sealed)| open_text(vault, &context("value", &team, &id), &sealed)).transpose()
    }
}

impl Change<'_> {
    /// A node with another key than the rest would write values that they cannot read. All rows have one key, so any tells.
    async fn require_same_key(&mut self, vault: &Vault) -> Result<()> {
        let used = self.one(sql!("SELECT key_id FROM secrets LIMIT 1"), |row| Ok(row.try_get::<String, _>(0)?)).await?;
        if used.is_some_and(|used| used != vault.id()) { Err(wrong_key()) } else { Ok(()) }
    }

    async fn put_secret(&mut self, team: &Team, vault: &Vault, draft: &SecretDraft<'_>) -> Result<SecretCreation> {
        self.require_team(team).await?;
        self.require_same_key(vault).await?;
        let idempotency = draft.idempotency.map(|it| format!("{} {}", it.key, it.request_digest));
        let all = self.all(sql!("SELECT * FROM secrets WHERE team = $1", team), StoredSecret::read).await?;
        let is_full = all.len() >= MOST_SECRETS;
        let is_name_taken = all.iter().any(|stored| stored.secret.name == draft.name);
        let has_key = |stored: &StoredSecret| {
            let key = stored.idempotency.as_ref().and_then(|text| text.split(' ').next());
            draft.idempotency.is_some_and(|given| key == Some(&given.key))
        };
        match all.into_iter().find(has_key) {
            Some(earlier) if earlier.idempotency == idempotency => return Ok(SecretCreation::Made(Box::new(earlier))),
            Some(_) => return Ok(SecretCreation::KeyTaken),
            None if is_name_taken => return Ok(SecretCreation::NameTaken),
            None if is_full => return Ok(SecretCreation::TooMany),
            None => {}
        }

        let id = format!("{ID_PREFIX}{}", aenv_api::id::short());
        let random = draft.has_random_placeholder.then(|| hex::encode(aenv_api::id::random::<24>()));
        let placeholder =
            random.as_ref().map(|random| vault.seal(&context("placeholder", team, &id), random.as_bytes()));
        let insert = sql!(
            "INSERT INTO secrets VALUES ($1, $2, $3, 1, $4, $5, $6, $7, $8, $9, $10, $10) RETURNING *",
            &id,
            team,
            draft.name,
            vault.id(),
            &vault.seal(&context("value", team, &id), draft.value.as_bytes()),
            placeholder.as_ref(),
            random.map(|random| sha256(random.as_bytes())).as_ref(),
            &to_json(draft.metadata)?,
            idempotency.as_ref(),
            Timestamp::now(),
        );
        let made = self.one(insert, StoredSecret::read).await?.ok_or_else(|| damaged("a new secret has no row"))?;
        Ok(SecretCreation::Made(Box::new(made)))
    }
}
