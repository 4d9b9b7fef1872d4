"""Which environment variables lead to a real model: a provider's key, its address, or a switch that selects it."""

import re

# Model providers, gateways and agents, as the names of their variables spell them.
_PROVIDERS = """
    AGY AI21 AIDER AI_GATEWAY ALEPH_ALPHA AMP ANTHROPIC ANYSCALE AZURE_AI BASETEN BEDROCK CEREBRAS CLAUDE CLINE
    CLOUDFLARE_AI CODESTRAL CODEX COHERE COPILOT CURSOR DASHSCOPE DATABRICKS DATAROBOT DEEPINFRA DEEPSEEK DEVIN DOUBAO
    DYNAMO FEATHERLESS FIREWORKS FX GEMINI GENAI GLM GOOSE GROK GROQ HELICONE HUGGINGFACE HUGGING_FACE JUNIE KIMI
    LITELLM LLAMA LLAMACPP LLM LMSTUDIO LM_STUDIO META MINIMAX MISTRAL MODEL MOONSHOT MUSE NEBIUS NVIDIA OLLAMA OPENAI
    OPENCODE OPENHANDS OPENROUTER OVHCLOUD PERPLEXITY PERPLEXITYAI PORTKEY QWEN REPLICATE ROVODEV SAMBANOVA SNOWFLAKE
    TETRATE TOGETHER TOGETHERAI VERTEX VERTEXAI VLLM VOLCENGINE WATSONX WRITER XAI ZAI ZHIPU ZHIPUAI
"""
# A harness needs the keys of these to start its sandboxes.
_SANDBOXES = """
    BEAM BL BOXD CUA DAYTONA E2B HARBOR HYPERBROWSER ISLO KERNEL MODAL MORPH OPENSANDBOX RUNLOOP SAIL SUPERSERVE
    TENSORLAKE USE_COMPUTER
"""
_KEY = r"KEYS?|TOKEN|SECRET|PASSWORD|PAT|CREDENTIALS?|CREDS|O?AUTH|(?:CUSTOM|DEFAULT|EXTRA)_HEADERS"
_ADDRESS = r"URL|URI|BASE|ENDPOINT|HOST|PROXY|RESOURCE"
_SWITCH = r"PROVIDER|API_TYPE|USE_\w+"
_ENDING = r"(?:_(?:\d+|ID|FILE|DESCRIPTOR|JSON|PATH))*"


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


# It is matched against the start of `NAME=value`.
MODEL_ACCESS = re.compile(
    "|".join(
        [
            rf"(?:\w*_)?{_any_of(_PROVIDERS)}_(?:\w*_)?(?:{_KEY}|{_ADDRESS}|{_SWITCH}){_ENDING}=",
            # A provider that is not listed. Nearly all of them name their variables so.
            rf"(?!{_any_of(_SANDBOXES)}_(?:API_KEY|API_BASE)=)(?:\w*_)?API_?(?:KEYS?|BASE)(?:_\w*)?=",
            r"\w+=(?-i:sk-)[\w-]{16}",
            # The clouds, whose general credentials also reach their models.
            r"AWS_(?:ACCESS_KEY_ID|SECRET_ACCESS_KEY|SE\w+_TOKEN|\w*PROFILE\w*|\w*BEDROCK\w*|WEB_IDENTITY_TOKEN_FILE)=",
            r"AWS_(?:CONTAINER_\w+|SHARED_CREDENTIALS_FILE)=",
            r"AZURE_(?:BASE_URL|AD_TOKEN|CLIENT_SECRET|RESOURCE_NAME)=",
            r"GOOGLE_(?:APPLICATION_CREDENTIALS|BASE_URL|HOST|CLOUD_ACCESS_TOKEN)=",
            r"HF_TOKEN=",
        ]
    ),
    re.IGNORECASE,
)


def leads_to_a_model(name: str, value: str = "") -> bool:
    return bool(MODEL_ACCESS.match(f"{name}={value}"))
