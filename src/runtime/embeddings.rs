//! Sentence embeddings from a sentence-transformers model in ONNX form, on the CPU.

use std::cell::OnceCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rten::Model;
use rten_tensor::NdTensor;
use rten_tensor::prelude::*;
use rten_text::tokenizer::{EncodeOptions, Tokenizer};

use crate::domain::sketch;
use crate::formats::embedding;
use crate::http::hub;

const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "onnx/model.onnx";
/// Longer text is cut, as these models were trained on short passages.
const MOST_TOKENS: usize = 128;
const MOST_CHARS: usize = 1024;
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(300);

/// Makes every reader use `model`, a folder or a repository on the hub.
pub fn install(model: &str) -> Result<()> {
    let encoder = Encoder::load(model).with_context(|| format!("can't load the embedding model {model}"))?;
    let embed = move |text: &str| {
        encoder.embed(text).inspect_err(|error| tracing::warn!("can't embed a sentence: {error}")).ok()
    };
    embedding::MODEL.set(Box::new(embed)).map_err(|_| anyhow!("an embedding model is already in use"))
}

struct Encoder {
    /// As JSON, since a tokenizer can't be shared between threads.
    tokenizer: String,
    model: Model,
}

impl Encoder {
    fn load(model: &str) -> Result<Self> {
        let folder = if Path::new(model).is_dir() { model.into() } else { download(model)? };
        let tokenizer = fs::read_to_string(folder.join(TOKENIZER)).context(TOKENIZER)?;
        let encoder = Self { tokenizer, model: Model::load_file(folder.join(WEIGHTS)).context(WEIGHTS)? };
        let dimensions = encoder.embed("probe")?.len();
        ensure!(
            dimensions <= sketch::DIMENSIONS,
            "it has {dimensions} dimensions, and the limit is {}",
            sketch::DIMENSIONS
        );
        Ok(encoder)
    }

    fn token_ids(&self, text: &str) -> Result<Vec<i32>> {
        thread_local!(static PARSED: OnceCell<Result<Tokenizer, String>> = const { OnceCell::new() });
        PARSED.with(|parsed| {
            let parsed = parsed
                .get_or_init(|| Tokenizer::from_json(&self.tokenizer).map_err(|error| error.to_string()));
            let tokenizer = parsed.as_ref().map_err(|error| anyhow!("{TOKENIZER}: {error}"))?;
            let encoded = tokenizer
                .encode(text, Some(EncodeOptions { max_chunk_len: Some(MOST_TOKENS), overlap: 0 }))?;
            Ok(encoded.token_ids().iter().map(|id| *id as i32).collect())
        })
    }

    /// The sum of the tokens' states. Only its direction matters, so that is as good as their mean.
    fn embed(&self, text: &str) -> Result<Vec<f32>> {
        let ids =
            self.token_ids(text.char_indices().nth(MOST_CHARS).map_or(text, |(end, _)| &text[..end]))?;
        let shape = [1, ids.len()];
        let inputs = [
            ("attention_mask", vec![1; ids.len()]),
            ("token_type_ids", vec![0; ids.len()]),
            ("input_ids", ids),
        ];
        let wanted = inputs.into_iter().filter_map(|(name, row)| {
            Some((self.model.find_node(name)?, NdTensor::from_data(shape, row).into()))
        });
        let output = *self.model.output_ids().first().context("the model has no output")?;
        let [states] = self.model.run_n(wanted.collect(), [output], None)?;
        let states: NdTensor<f32, 3> = states.try_into()?;
        Ok((0..states.size(2)).map(|dimension| states.slice((0, .., dimension)).iter().sum()).collect())
    }
}

fn download(model: &str) -> Result<PathBuf> {
    let repo =
        hub::repository(model).context("it is neither a folder nor a repository such as owner/name")?;
    let cache = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder = cache
        .context("there is no home folder to keep it in: set XDG_CACHE_HOME")?
        .join("rotwatch")
        .join(repo);
    for file in [TOKENIZER, WEIGHTS].into_iter().filter(|file| !folder.join(file).exists()) {
        let access = hub::Access::from_environment()
            .context("it hasn't been downloaded, and HF_HUB_OFFLINE is set")?;
        let response = access.open(repo, file, DOWNLOAD_TIMEOUT).context(file)?;
        eprintln!("downloading {repo}/{file} to {}", folder.display());
        let bar = ProgressBar::new(response.content_length().unwrap_or(0));
        bar.set_style(ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes}")?);
        fs::create_dir_all(folder.join(WEIGHTS).with_file_name(""))?;
        // Renamed only when whole, so a broken download is never mistaken for the model.
        let mut partial = tempfile::NamedTempFile::new_in(&folder)?;
        std::io::copy(&mut bar.wrap_read(response), &mut partial).context(file)?;
        partial.persist(folder.join(file))?;
        bar.finish_and_clear();
    }
    Ok(folder)
}
