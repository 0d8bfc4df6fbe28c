import pytest

from tests.engine.models import save_tiny_model

collect_ignore = ["inside", "platform"]

# vLLM's CPU attention has no smaller heads. With tied embeddings, a random model would repeat one token.
SHAPE = {"head_dim": 32, "hidden_size": 128, "tie_word_embeddings": False}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders by family. "lfm3" has full attention, a window and recurrent state."""
    folder = tmp_path_factory.mktemp("models")
    return {name: save_tiny_model(folder / name, name, **SHAPE) for name in ("llama", "gemma3_text", "lfm3")}
