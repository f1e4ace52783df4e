// Stubs, as in ExecuTorch.kt.
package org.pytorch.executorch.extension.asr

class AsrTranscribeConfig(maxNewTokens: Long = 128, decoderStartTokenId: Long = 0)

class AsrModule(modelPath: String, tokenizerPath: String, dataPath: String? = null, preprocessorPath: String? = null) {
    fun transcribe(wavPath: String, config: AsrTranscribeConfig): String = TODO()
}
