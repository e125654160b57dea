//! A training example: a query vector and its relevant documents, grouped by intent (a meaning of the query).

use std::collections::BTreeSet;

use lowbit_fanout::{Vectors, dot_product, normalize};

use crate::kernels::add_scaled;

const K_MEANS_ITERATION_COUNT: usize = 3;

pub struct Example {
    /// A unit vector.
    pub query: Vec<f32>,
    /// The indices of the relevant documents, in ascending order.
    relevant_documents: Vec<u32>,
    /// The intent index of each of `relevant_documents`.
    intents: Vec<u32>,
    /// For each intent, its document that is nearest to the query.
    pub representatives: Vec<u32>,
}

impl Example {
    /// Treats each of `documents` as a separate intent.
    pub fn from_results(query: &[f32], documents: &[u32]) -> Self {
        Self {
            query: query.into(),
            relevant_documents: documents.into(),
            intents: (0..documents.len() as u32).collect(),
            representatives: documents.into(),
        }
    }

    /// Clusters `documents`, which are rows of `corpus_vectors`, into at most `max_intent_count` intents.
    pub fn from_clusters(query: &[f32], documents: &[u32], corpus_vectors: &Vectors, max_intent_count: usize) -> Self {
        let vectors = corpus_vectors.select_rows(documents.iter().map(|&document| document as usize));
        let centroids = select_initial_centroids(query, &vectors, max_intent_count);
        let assignments = run_spherical_k_means(&vectors, centroids);

        // Intents are the non-empty clusters, renumbered consecutively.
        let clusters = Vec::from_iter(BTreeSet::from_iter(assignments.iter().copied()));
        let intents = assignments.iter().map(|cluster| clusters.partition_point(|other| other < cluster) as u32);
        let find_representative = |&cluster: &usize| {
            let members = (0..documents.len()).filter(|&row| assignments[row] == cluster);
            find_argmax(members, |row| dot_product(vectors.row(row), query)).map(|row| documents[row])
        };
        Self {
            query: query.into(),
            relevant_documents: documents.into(),
            intents: intents.collect(),
            representatives: clusters.iter().filter_map(find_representative).collect(),
        }
    }

    pub fn intent_count(&self) -> usize {
        self.representatives.len()
    }

    /// Returns the intent index of `document`, or `None` if it is not relevant to the query.
    pub fn find_intent(&self, document: u32) -> Option<usize> {
        self.relevant_documents.binary_search(&document).ok().map(|position| self.intents[position] as usize)
    }
}

/// Returns the index with the highest score. Ties go to the last index.
fn find_argmax(indices: impl Iterator<Item = usize>, compute_score: impl Fn(usize) -> f32) -> Option<usize> {
    let scored_indices = indices.map(|index| (index, compute_score(index)));
    scored_indices.max_by(|(_, left), (_, right)| left.total_cmp(right)).map(|(index, _)| index)
}

/// Selects up to `max_count` of `vectors` by farthest-point sampling, starting with the one nearest to `query`.
fn select_initial_centroids(query: &[f32], vectors: &Vectors, max_count: usize) -> Vec<Vec<f32>> {
    // Each vector's highest cosine with any centroid. The initial values are below every cosine, and lowest for the
    // vector that is nearest to the query.
    let mut max_similarities = Vec::from_iter(vectors.rows().map(|vector| -2.0 - dot_product(vector, query)));
    let mut centroids = Vec::new();
    for _ in 0..max_count.min(vectors.count()) {
        let farthest_row =
            (0..vectors.count()).min_by(|&left, &right| max_similarities[left].total_cmp(&max_similarities[right]));
        let centroid = vectors.row(farthest_row.unwrap_or(0));
        for (max_similarity, vector) in max_similarities.iter_mut().zip(vectors.rows()) {
            *max_similarity = dot_product(vector, centroid).max(*max_similarity);
        }
        centroids.push(centroid.to_vec());
    }
    centroids
}

/// Returns the cluster index of each of `vectors`.
fn run_spherical_k_means(vectors: &Vectors, mut centroids: Vec<Vec<f32>>) -> Vec<usize> {
    let mut assignments = Vec::new();
    for _ in 0..K_MEANS_ITERATION_COUNT {
        let find_nearest_cluster =
            |vector| find_argmax(0..centroids.len(), |cluster| dot_product(&centroids[cluster], vector)).unwrap_or(0);
        assignments = vectors.rows().map(find_nearest_cluster).collect();

        centroids.iter_mut().for_each(|centroid| centroid.fill(0.0));
        for (vector, &cluster) in vectors.rows().zip(&assignments) {
            add_scaled(&mut centroids[cluster], vector, 1.0);
        }
        for centroid in &mut centroids {
            normalize(centroid);
        }
    }
    assignments
}
