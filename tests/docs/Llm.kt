// Stubs, as in ExecuTorch.kt.
package org.pytorch.executorch.extension.llm

interface LlmCallback {
    fun onResult(result: String)
}

class LlmGenerationConfig {
    class Builder {
        fun echo(echo: Boolean): Builder = TODO()
        fun seqLen(seqLen: Int): Builder = TODO()
        fun temperature(temperature: Float): Builder = TODO()
        fun build(): LlmGenerationConfig = TODO()
    }

    companion object {
        fun create(): Builder = TODO()
    }
}

class LlmModule(modulePath: String, tokenizerPath: String, temperature: Float) {
    fun resetContext(): Unit = TODO()
    fun generate(prompt: String, config: LlmGenerationConfig, llmCallback: LlmCallback): Unit = TODO()
}
