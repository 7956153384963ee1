import pytest


@pytest.fixture(scope="session")
def server(serve):
    with serve("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "--max-context", "2048") as running:
        yield running


@pytest.fixture
def weather():
    """A function's name, description and schema."""
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 20}, "unit": {"enum": ["celsius", "fahrenheit"]}},
        "required": ["city", "unit"],
        "additionalProperties": False,
    }
    return "get_weather", "Gives the weather in a city.", schema
