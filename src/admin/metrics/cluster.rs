//! The metrics of a cluster, as this node sees it.

use super::page::Page;
use crate::node::{MemberState, Metrics};

pub(super) fn render(page: &mut Page, metrics: &Metrics) {
    page.one(metrics).gauge(
        "forebay_drained",
        "1 while the node asks hosts to read elsewhere.",
        |it| it.drained,
    );
    let Some(cluster) = &metrics.cluster else {
        return;
    };
    page.one(cluster)
        .gauge(
            "forebay_cluster_catalog_failing",
            "1 while the node cannot use the catalog.",
            |it| it.catalog_error.is_some(),
        )
        .gauge(
            "forebay_cluster_config_refused",
            "1 while the config file has a fault, so that its members are not taken.",
            |it| it.config_error.is_some(),
        )
        .gauge(
            "forebay_cluster_disagreeing_members",
            "Running members whose list of members differs from this node's.",
            |it| it.members.iter().filter(|it| it.disagrees).count(),
        );
    let states = MemberState::ALL.map(|state| ([state.name().to_owned()], state));
    page.rows(["state"], states).gauge(
        "forebay_cluster_members",
        "The members in this node's list.",
        |state| {
            cluster
                .members
                .iter()
                .filter(|it| it.state == state)
                .count()
        },
    );
    let datasets = metrics.datasets.iter();
    page.rows(
        ["dataset"],
        datasets.map(|it| ([it.name.clone()], it.ownership)),
    )
    .gauge(
        "forebay_dataset_shards",
        "The parts in which the current version is shared out.",
        |it| u64::from(it.shards),
    )
    .gauge(
        "forebay_dataset_owned_shards",
        "Those that this node owns.",
        |it| u64::from(it.owned_shards),
    )
    .gauge(
        "forebay_dataset_owned_bytes",
        "The size of what they hold.",
        |it| it.owned_bytes,
    );
}
