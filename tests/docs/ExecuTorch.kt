// Stubs of the part of ExecuTorch's Android API that the docs call. They only have to compile.
package org.pytorch.executorch

class Tensor {
    val dataAsFloatArray: FloatArray get() = TODO()
    val dataAsLongArray: LongArray get() = TODO()

    companion object {
        fun fromBlob(data: FloatArray, shape: LongArray): Tensor = TODO()
        fun fromBlob(data: LongArray, shape: LongArray): Tensor = TODO()
    }
}

class EValue {
    fun toTensor(): Tensor = TODO()
    fun toStr(): String = TODO()

    companion object {
        fun from(tensor: Tensor): EValue = TODO()
    }
}

class Module {
    fun forward(vararg inputs: EValue): Array<EValue> = TODO()
    fun execute(methodName: String, vararg inputs: EValue): Array<EValue> = TODO()

    companion object {
        fun load(modelPath: String): Module = TODO()
    }
}
