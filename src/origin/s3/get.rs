//! GetObject for a range.

use std::ops::Range;

use bytes::Bytes;

use super::{Bucket, list};
use crate::origin::identity::Identity;
use crate::origin::resume::{Fetch, Meter, Reply};
use crate::origin::{Error, Object, text};

impl Fetch for Bucket {
    async fn fetch(&self, object: &Object, range: Range<u64>) -> Result<Reply, Error> {
        let (identity, key) = (Identity::of(object), self.full_key(&object.key));
        let target = identity.target(&key, "versionId");
        let failure = match self
            .send(identity.request(&range)?, &target, Bytes::new())
            .await
        {
            Ok(response) => return identity.accept(response, &range, object.size),
            Err(failure) => failure,
        };
        if failure.refusal.code != "InvalidObjectState" {
            return Err(failure.error);
        }
        let class = match failure
            .refusal
            .detail("StorageClass", "x-amz-storage-class")
        {
            Some(class) => Some(class.to_owned()),
            None => list::storage_class(self, &object.key).await,
        };
        Err(Error::Permanent(format!(
            "it is archived in storage class {}; restore it (aws s3api restore-object)",
            text::excerpt(class.as_deref().unwrap_or("unknown"))
        )))
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }
}
