"""The formats in which models write tool calls. Each file describes those of one family."""

from mainstay.handler.tools.formats import (
    deepseek,
    dsml,
    gemma4,
    glm,
    granite,
    harmony,
    hermes,
    kimi,
    lfm2,
    llama3,
    minimax,
    mistral,
    nemotron,
    qwen3_coder,
)

# In the order in which a template is tried against them: a format comes before any whose sign its templates also have.
FORMATS = {
    format.name: format
    for format in (
        harmony.HARMONY,
        gemma4.GEMMA_4,
        dsml.DEEPSEEK_V3_2,
        dsml.DEEPSEEK_V4,
        deepseek.DEEPSEEK_V3,
        deepseek.DEEPSEEK_V3_1,
        kimi.KIMI_K2,
        minimax.MINIMAX_M2,
        nemotron.NEMOTRON,
        granite.GRANITE,
        lfm2.LFM2,
        glm.GLM,
        qwen3_coder.QWEN3_CODER,
        hermes.SMOLLM2,
        hermes.HERMES,
        mistral.MISTRAL,
        mistral.MISTRAL_ARRAY,
        llama3.LLAMA_3,
    )
}
# For a model that is told of tools by our own prompt.
FALLBACK_FORMAT = hermes.SMOLLM2
