//! Seeking a short name, which has no registry, in several registries.
//!
//! A name passes to the next registry only when one says that it lacks the image. Otherwise an outage or an expired login
//! would let whoever owns the name in a later registry supply the image.
//!
//! Docker Hub and others answer for an unknown repository as they do for a private one, so such a denial has to count as
//! absence. It does not where the registry has served the name before, since that is how a lost permission looks.

use std::time::SystemTime;

use aenv_api::template::RegistryCredentials;
use serde::{Deserialize, Serialize};

use crate::name::{self, DOCKER_HUB, Reference};
use crate::{AllowedRegistries, Error, ErrorKind, Freshness, Image, Prefix, Resolver};

/// Where short names are sought, in order. With no entries, they are Docker Hub's.
#[derive(Debug, Clone, Default)]
pub struct SearchList(pub Vec<Prefix>);

/// What a search last learnt of one full name, with one login.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Presence {
    Present,
    /// It was passed over, and a later registry had the image. The time is when it was last asked, answered or not.
    Absent(SystemTime),
}

/// One of the full names that a short name may stand for.
struct Candidate<'a> {
    resolver: &'a Resolver,
    name: Reference,
    credentials: Option<RegistryCredentials>,
}

enum Outcome {
    Found(Box<Image>),
    /// The next registry may be asked.
    Absent(Error),
    /// Likewise, by an answer that is recent enough to be used without asking.
    RecentlyAbsent,
    Failed(Error),
}

impl SearchList {
    /// Like [`Resolver::find`], in the first allowed registry that has the image.
    ///
    /// Clients choose a login by the name alone, so `credentials` that come with a short name are for Docker Hub, and go
    /// to no other registry.
    pub async fn find(
        &self,
        resolver: &Resolver,
        allowed: &AllowedRegistries,
        name: &str,
        credentials: Option<RegistryCredentials>,
        freshness: Freshness,
    ) -> Result<Image, Error> {
        if self.0.is_empty() || name::has_registry(name) {
            allowed.check(name)?;
            return resolver.find(name, credentials, freshness).await;
        }
        let candidates = self.full_names(name, allowed)?.into_iter().map(|name| {
            let credentials = credentials.clone().filter(|_| name.registry() == DOCKER_HUB);
            Candidate { resolver, name, credentials }
        });
        search(&Vec::from_iter(candidates), freshness).await.map_err(|error| match credentials {
            Some(_) => error.advise("a login that comes with a short name is used only for Docker Hub"),
            None => error,
        })
    }

    fn full_names(&self, short: &str, allowed: &AllowedRegistries) -> Result<Vec<Reference>, Error> {
        name::parse(short)?;
        let mut names = Vec::new();
        for prefix in &self.0 {
            let name = name::parse(&format!("{prefix}/{short}"))?;
            if !names.contains(&name) {
                names.push(name);
            }
        }
        allowed.select(names)
    }
}

async fn search(candidates: &[Candidate<'_>], freshness: Freshness) -> Result<Image, Error> {
    let mut failures = Vec::new();
    let mut passed_over = Vec::new();
    for (index, candidate) in candidates.iter().enumerate() {
        let later = &candidates[index + 1..];
        match candidate.ask(freshness).await {
            Outcome::Found(image) => {
                for earlier in passed_over {
                    Candidate::note(earlier, Presence::Absent(SystemTime::now())).await;
                }
                return Ok(*image);
            }
            Outcome::Absent(error) => {
                passed_over.push(candidate);
                failures.push(error);
            }
            Outcome::RecentlyAbsent => failures.push(candidate.was_absent()),
            Outcome::Failed(error) if later.is_empty() => failures.push(error),
            Outcome::Failed(error) => {
                let later = Vec::from_iter(later.iter().map(|later| later.name.whole())).join(" or ");
                let reason = "it may have the image, so the search ends there";
                failures.push(error.advise(format_args!("{reason}; if you mean {later}, write the name in full")));
                break;
            }
        }
    }
    Err(Error::of_search(failures))
}

impl Candidate<'_> {
    async fn ask(&self, freshness: Freshness) -> Outcome {
        let known = self.recall().await;
        if let Some(Presence::Absent(asked_at)) = known
            && let Some(outcome) = self.confirm_absence(asked_at, freshness).await
        {
            return outcome;
        }
        let was_present = known == Some(Presence::Present);
        match self.resolver.find(&self.name.whole(), self.credentials.clone(), freshness).await {
            Ok(image) => {
                if !was_present {
                    self.note(Presence::Present).await;
                }
                Outcome::Found(Box::new(image))
            }
            Err(error) if error.kind() == ErrorKind::Unauthorized && was_present => Outcome::Failed(error),
            Err(error) if error.may_be_absent() => Outcome::Absent(error),
            Err(error) => Outcome::Failed(error),
        }
    }

    /// Keeps the name with the later registry while this one is away. Gives nothing if it may have the image by now.
    async fn confirm_absence(&self, asked_at: SystemTime, freshness: Freshness) -> Option<Outcome> {
        if freshness == Freshness::Current {
            return None;
        }
        if self.credentials.is_none() && freshness.accepts(&self.name, asked_at) {
            return Some(Outcome::RecentlyAbsent);
        }
        match self.resolver.probe(&self.name, self.credentials.clone()).await {
            Err(error) if error.may_be_absent() => Some(Outcome::Absent(error)),
            Err(error) if error.kind() == ErrorKind::Unreachable => {
                tracing::warn!("taking it that the registry still lacks {error}");
                Some(Outcome::Absent(error))
            }
            _ => None,
        }
    }

    fn was_absent(&self) -> Error {
        Error::new(ErrorKind::NotFound, format!("image {}: not found when the registry was last asked", self.name))
    }

    async fn recall(&self) -> Option<Presence> {
        serde_json::from_str(&self.resolver.records().get(&self.key()).await?).ok()
    }

    async fn note(&self, presence: Presence) {
        self.resolver.records().set(&self.key(), serde_json::to_string(&presence).ok()).await;
    }

    fn key(&self) -> String {
        format!("{} in searches", self.resolver.key_of(&self.name, self.credentials.as_ref()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full_names(list: &[&str], allowed: &[&str], short: &str) -> Result<Vec<String>, Error> {
        let list = SearchList(list.iter().map(|prefix| prefix.parse().unwrap()).collect());
        let allowed = AllowedRegistries(allowed.iter().map(|prefix| (*prefix).to_owned()).collect());
        Ok(list.full_names(short, &allowed)?.iter().map(Reference::whole).collect())
    }

    #[test]
    fn only_docker_hub_has_a_library() {
        let list = ["a.test:5000/team/", "index.docker.io", "ghcr.io", "docker.io"];
        let expected = ["a.test:5000/team/x:1", "docker.io/library/x:1", "ghcr.io/x:1"];
        assert_eq!(full_names(&list, &[], "x:1").unwrap(), expected);
        assert_eq!(full_names(&list[1..], &[], "me/x").unwrap(), ["docker.io/me/x:latest", "ghcr.io/me/x:latest"]);
        assert!(full_names(&list, &[], "../x").is_err());
    }

    #[test]
    fn only_allowed_names_are_sought() {
        let list = ["docker.io", "ghcr.io"];
        assert_eq!(full_names(&list, &["ghcr.io/me"], "me/x").unwrap(), ["ghcr.io/me/x:latest"]);
        let refusal = full_names(&list, &["ghcr.io/me"], "x").unwrap_err().to_string();
        assert!(refusal.contains("docker.io/library/x or ghcr.io/x; its allow_registries"), "{refusal}");
    }
}
