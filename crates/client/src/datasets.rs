//! Pulling lists of images, and listing, labelling and sizing what has come of them.

use aenv_api::{
    build::TemplateDetail,
    dataset::{LabelChanges, Labels, ListPull, ListedTemplate, PullStatus, Selection, StoreUse},
};
use reqwest::Method;

use crate::{
    Client, Result,
    endpoint::{decode, send},
};

impl Client {
    /// Every template that the selection has.
    pub async fn select_templates(&self, selection: &Selection) -> Result<Vec<ListedTemplate>> {
        self.pages(&["v2", "templates"], selection.clone(), |query| &mut query.next_token).await
    }

    /// Every image that was started by name, and that the selection has.
    pub async fn select_images(&self, selection: &Selection) -> Result<Vec<ListedTemplate>> {
        self.pages(&["images"], selection.clone(), |query| &mut query.next_token).await
    }

    /// Finds a template by its name, or by that of the listed image that it was made from.
    pub async fn template_id(&self, name: &str) -> Result<String> {
        let detail: TemplateDetail = decode(send(self.read(&["v2", "templates", name])?).await?).await?;
        Ok(detail.template_id)
    }

    /// Returns all the labels that the template then has.
    pub async fn change_labels(&self, template: &str, changes: &LabelChanges) -> Result<Labels> {
        decode(self.put(&["templates", template, "labels"], changes).await?).await
    }

    /// Queues a list under an ID of the caller's choice. The server does the work.
    pub async fn pull_list(&self, id: &str, request: &ListPull) -> Result<PullStatus> {
        decode(self.put(&["pulls", id], request).await?).await
    }

    pub async fn pull_status(&self, id: &str) -> Result<PullStatus> {
        decode(send(self.read(&["pulls", id])?).await?).await
    }

    pub async fn cancel_pull(&self, id: &str) -> Result<()> {
        self.delete(&["pulls", id]).await
    }

    /// This reads the whole catalog, and can take any time.
    pub async fn store_use(&self) -> Result<Vec<StoreUse>> {
        decode(send(self.endpoint.request(Method::GET, &["store", "usage"])?).await?).await
    }
}
